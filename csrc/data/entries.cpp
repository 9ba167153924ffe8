// The pieces of a cache's file. See Note [Payload]. Files outlast releases, so their table names
// each dtype, where a manifest has the numbers of one build of torch and numpy.
#include <c10/util/accumulate.h>
#include <pybind11/numpy.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <unistd.h>

#include "core/host_memory.h"
#include "data/checksum.h"
#include "data/payload.h"

namespace ddpsync {
namespace {

// A part of this size is still in the CPU's cache when it has been read.
constexpr int64_t kReadBytes = 512 << 10;
// From this size on, the host allocator reuses memory.
constexpr int64_t kLargeBytes = 64 << 10;

// Library, dtype, sizes, strides, bytes, the bytes of a word, those of them that are stored, and
// the checksum of what is stored.
using Row = std::tuple<std::string, std::string, std::vector<int64_t>, std::vector<int64_t>,
                       int64_t, int, int, uint64_t>;

// Calls `function` with a zero of the unsigned type that has `width` bytes.
template <class Function>
void with_word(int width, Function function) {
  if (width == 8) return function(uint64_t{});
  if (width == 4) return function(uint32_t{});
  if (width == 2) return function(uint16_t{});
  function(uint8_t{});
}

// Alignments, labels and tokens are small numbers in wide types, so most of their bytes are zero.
int bytes_in_use(const void* words, int width, int64_t count) {
  uint64_t bits = 0;
  with_word(width, [&](auto all) {
    for (int64_t i = 0; i < count; ++i) all |= static_cast<const decltype(all)*>(words)[i];
    bits = all;
  });
  return bits >> 8 == 0 ? 1 : bits >> 16 == 0 ? 2 : width;
}

void convert_words(const void* from, int from_width, void* to, int to_width, int64_t count) {
  with_word(from_width, [&](auto source) {
    with_word(to_width, [&](auto target) {
      std::copy_n(static_cast<const decltype(source)*>(from), count,
                  static_cast<decltype(target)*>(to));
    });
  });
}

uint64_t checksum(std::string_view data) {
  Checksum sum;
  sum.add(reinterpret_cast<const std::byte*>(data.data()), data.size());
  return sum.value();
}

std::pair<std::string, std::string> type_names(const Piece& piece) {
  if (piece.kind == Piece::Kind::kBytes) return {"bytes", ""};
  if (piece.is_tensor()) {
    return {"torch", torch::getTHPDtype(piece.layout().dtype)->name};
  }
  py::dtype dtype(static_cast<int>(piece.type < 0 ? ~piece.type : piece.type));
  if (piece.type < 0) dtype = dtype.attr("newbyteorder")();
  return {"numpy", dtype.attr("str").cast<std::string>()};
}

// Returns the table of the pieces, and the bytes to store for each.
std::pair<std::vector<Row>, py::list> write_pieces(const Payload& payload) {
  const std::unique_ptr<std::byte[]> buffer(new std::byte[payload.bytes]);
  payload.copies_to(buffer.get()).run_on_this_thread();
  std::vector<Row> table;
  py::list parts;
  for (const Piece& piece : read_manifest(payload.manifest())) {
    const std::byte* words = buffer.get() + piece.offset;
    const int64_t item = piece.bytes ? piece.bytes / c10::multiply_integers(piece.sizes) : 1;
    const int width = item == 2 || item == 4 || item == 8 ? item : 1;
    const int64_t count = piece.bytes / width;
    const int stored = bytes_in_use(words, width, count);
    const py::object part = steal(PyBytes_FromStringAndSize(nullptr, count * stored));
    convert_words(words, width, PyBytes_AS_STRING(part.ptr()), stored, count);
    const auto [library, dtype] = type_names(piece);
    table.emplace_back(library, dtype, at::IntArrayRef(piece.sizes).vec(),
                       at::IntArrayRef(piece.strides).vec(), piece.bytes, width, stored,
                       checksum(part.cast<std::string_view>()));
    parts.append(part);
  }
  return {std::move(table), std::move(parts)};
}

// A value for the row, and where its bytes are to go. Large ones get memory that is reused, since
// faulting in a fresh page costs more than reading it. `large` collects that memory.
std::pair<py::object, void*> allocate_for(const Row& row, std::vector<at::Tensor>& large) {
  const auto& [library, dtype, sizes, strides, bytes, width, stored, sum] = row;
  if (library == "bytes") {
    py::object value = steal(PyBytes_FromStringAndSize(nullptr, bytes));
    return {value, PyBytes_AS_STRING(value.ptr())};
  }
  if (library == "numpy" && bytes < kLargeBytes) {
    py::array array(py::dtype(dtype), sizes, strides);
    return {array, array.mutable_data()};
  }
  Layout layout{{bytes}, {1}, at::kByte};
  if (library == "torch") {
    const py::object type = py::module_::import("torch").attr(dtype.c_str());
    if (!THPDtype_Check(type.ptr())) fail("torch has no dtype ", dtype, ".");
    layout = {c10::DimVector(sizes.begin(), sizes.end()),
              c10::DimVector(strides.begin(), strides.end()),
              reinterpret_cast<THPDtype*>(type.ptr())->scalar_type};
  }
  at::Tensor tensor = allocate(layout, at::kCPU);
  void* data = bytes_of(tensor);
  if (bytes >= kLargeBytes) large.push_back(tensor);
  py::object value = wrap(std::move(tensor));
  if (library == "numpy") value = py::array(py::dtype(dtype), sizes, strides, data, value);
  return {std::move(value), data};
}

// Reads and does not map: a file that is cut short or lost would be a bus error.
bool read_checked(int file, int64_t& offset, const Row& row, std::byte* to) {
  const auto& [library, dtype, sizes, strides, bytes, width, stored, expected] = row;
  const int64_t count = bytes / width, step = kReadBytes / width;
  const std::unique_ptr<std::byte[]> narrow(
      stored < width ? new std::byte[std::min(step, count) * stored] : nullptr);
  Checksum sum;
  for (int64_t done = 0; done < count; done += step) {
    const int64_t words = std::min(step, count - done);
    std::byte* place = narrow ? narrow.get() : to + done * width;
    if (pread(file, place, words * stored, offset) != words * stored) return false;
    offset += words * stored;
    sum.add(place, words * stored);
    if (narrow) convert_words(place, stored, to + done * width, width, words);
  }
  return sum.value() == expected;
}

// Returns the pieces that lie in `file` from `start` on, or None if one is damaged.
py::object read_pieces(int file, int64_t start, const std::vector<Row>& table) {
  py::list values;
  std::vector<std::byte*> places;
  std::vector<at::Tensor> large;
  for (const Row& row : table) {
    const auto [value, place] = allocate_for(row, large);
    values.append(value);
    places.push_back(static_cast<std::byte*>(place));
  }
  if (!large.empty()) size_host_reserve(large);
  bool is_whole = true;
  {
    const py::gil_scoped_release unlocked;
    for (size_t i = 0; is_whole && i < table.size(); ++i) {
      is_whole = read_checked(file, start, table[i], places[i]);
    }
  }
  if (!is_whole) return py::none();
  return values;
}

}  // namespace

void bind_entries(py::module_& module) {
  using namespace py::literals;
  module.def("checksum", &checksum, "data"_a);
  module.def("write_pieces", &write_pieces, "payload"_a);
  module.def("read_pieces", &read_pieces, "file"_a, "start"_a, "table"_a);
}

}  // namespace ddpsync
