// Note [Payload]
// A value that leaves its process, for a slab or a record, is pickled without its bulk. Tensors,
// numpy arrays and long byte strings become pieces of one buffer, which a manifest lists, and the
// pickle that remains, its skeleton, names them by number.
#pragma once

#include <unordered_map>

#include "core/pack.h"
#include "python.h"

namespace ddpsync {

// malloc maps fresh pages for blocks of this size, so such tensors take a pack's memory instead.
constexpr int64_t kAlwaysFreshBytes = 32 << 20;

struct Piece {
  // A kHostTensor is left out of a slab's upload.
  enum class Kind : int64_t { kTensor, kArray, kBytes, kHostTensor };

  Kind kind;
  int64_t type;  // torch's or numpy's number for its dtype
  int64_t offset, bytes;
  c10::DimVector sizes, strides;  // in the units of its library

  bool is_tensor() const { return kind == Kind::kTensor || kind == Kind::kHostTensor; }
  Layout layout() const { return {sizes, strides, static_cast<at::ScalarType>(type)}; }
  // An array over `data`, which `owner` keeps alive.
  py::object array_over(std::byte* data, py::handle owner) const;
  // An ordinary value with memory of its own, and where its bytes are to go.
  std::pair<py::object, std::byte*> allocate() const;
  py::object copy_from(const std::byte* buffer) const;
};

using Pieces = c10::SmallVector<Piece, 4>;
Pieces read_manifest(std::string_view manifest);

bool is_plain_on_host(py::handle value);

class Payload {
 public:
  // A pickler's persistent_id: the piece's number, or None for an object that is to be pickled.
  py::object take(py::handle value);

  // For a batch that goes to a GPU: the objects in it that are moved by their own `to`.
  py::list find_movables(py::handle batch);
  // The tensors taken so far stay on the host.
  void keep_on_host();

  std::string manifest() const;
  // What stacks, trims and packs all pieces into `buffer`, in one pass.
  Copies copies_to(std::byte* buffer) const;
  py::list copy_pieces() const;

  int64_t bytes = 0, untrimmed_bytes = 0;
  bool has_other_tensors = false;  // or anything else for which the upload is not enough

 private:
  struct Item {
    Piece piece;
    py::object value;  // held, so that no other object gets its address
    Source source;     // of a tensor
    py::object dense;  // of the others: what holds `data`
    const void* data;

    void add_to(Copies& copies, std::byte* to) const;
  };

  std::optional<Item> item_for(py::handle value);

  std::vector<Item> items_;
  std::unordered_map<PyObject*, size_t> numbers_;
  py::handle left_on_host_;
};

}  // namespace ddpsync
