// The pieces of a cache's file. See Note [Payload]. Files outlast releases, so their table names
// each dtype, where a manifest has the numbers of one build of torch and numpy.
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
constexpr int64_t kReadBytes = 256 << 10;
// From this size on, the host allocator reuses memory.
constexpr int64_t kLargeBytes = 64 << 10;

// Library, dtype, sizes, strides, offset, bytes and checksum.
using Row = std::tuple<std::string, std::string, std::vector<int64_t>, std::vector<int64_t>,
                       int64_t, int64_t, uint64_t>;

uint64_t checksum(std::string_view data) {
  Checksum sum;
  sum.add(reinterpret_cast<const std::byte*>(data.data()), data.size());
  return sum.value();
}

std::pair<std::string, std::string> type_names(const Piece& piece) {
  if (piece.kind == Piece::Kind::kBytes) return {"bytes", ""};
  if (piece.kind == Piece::Kind::kTensor) {
    return {"torch", torch::getTHPDtype(piece.layout().dtype)->name};
  }
  py::dtype dtype(static_cast<int>(piece.type < 0 ? ~piece.type : piece.type));
  if (piece.type < 0) dtype = dtype.attr("newbyteorder")();
  return {"numpy", dtype.attr("str").cast<std::string>()};
}

// Returns the table of the pieces, and their bytes.
std::pair<std::vector<Row>, py::object> write_pieces(const Payload& payload) {
  py::object data = steal(PyBytes_FromStringAndSize(nullptr, payload.bytes));
  char* start = PyBytes_AS_STRING(data.ptr());
  std::memset(start, 0, payload.bytes);  // the gaps must not carry old memory to the disk
  payload.copies_to(reinterpret_cast<std::byte*>(start)).run_on_this_thread();
  std::vector<Row> table;
  for (const Piece& piece : read_manifest(payload.manifest())) {
    const auto [library, dtype] = type_names(piece);
    table.emplace_back(library, dtype, at::IntArrayRef(piece.sizes).vec(),
                       at::IntArrayRef(piece.strides).vec(), piece.offset, piece.bytes,
                       checksum(std::string_view(start + piece.offset, piece.bytes)));
  }
  return {std::move(table), std::move(data)};
}

// A value for the row, and where its bytes are to go. Large ones get memory that is reused, since
// faulting in a fresh page costs more than reading it. `large` collects that memory.
std::pair<py::object, void*> allocate_for(const Row& row, std::vector<at::Tensor>& large) {
  const auto& [library, dtype, sizes, strides, offset, bytes, sum] = row;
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
bool read_checked(int file, int64_t offset, std::byte* to, int64_t bytes, uint64_t expected) {
  Checksum sum;
  for (int64_t done = 0; done < bytes; done += kReadBytes) {
    const int64_t part = std::min(kReadBytes, bytes - done);
    if (pread(file, to + done, part, offset + done) != part) return false;
    sum.add(to + done, part);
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
      const auto& [library, dtype, sizes, strides, offset, bytes, sum] = table[i];
      is_whole = read_checked(file, start + offset, places[i], bytes, sum);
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
