// A value as one string of bytes: a header, its pieces, manifest and skeleton. See Note [Payload].
#include "core/host_memory.h"
#include "data/payload.h"

namespace ddpsync {
namespace {

struct RecordHeader {
  int64_t piece_bytes, manifest_bytes;
};

// Cheaper than py::buffer_info, which copies the shape and format.
struct BufferView : Py_buffer {
  BufferView(py::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), this, flags) != 0) throw py::error_already_set();
  }
  ~BufferView() { PyBuffer_Release(this); }
  BufferView(const BufferView&) = delete;
};

py::object write_record(const Payload& payload, std::string_view skeleton) {
  const std::string manifest = payload.manifest();
  const RecordHeader header{payload.bytes, static_cast<int64_t>(manifest.size())};
  py::object record = steal(PyBytes_FromStringAndSize(
      nullptr, sizeof header + payload.bytes + manifest.size() + skeleton.size()));
  char* pieces = PyBytes_AS_STRING(record.ptr()) + sizeof header;
  std::memcpy(pieces - sizeof header, &header, sizeof header);
  payload.copies_to(reinterpret_cast<std::byte*>(pieces)).run_on_this_thread();
  std::copy(skeleton.begin(), skeleton.end(),
            std::copy(manifest.begin(), manifest.end(), pieces + payload.bytes));
  return record;
}

// Returns copies of the skeleton and the pieces. If `more_follow`, their memory is kept for reuse.
py::object read_record(py::handle record, bool more_follow) {
  const BufferView view(record, PyBUF_SIMPLE);
  RecordHeader header;
  std::memcpy(&header, view.buf, sizeof header);
  const auto* buffer = static_cast<const std::byte*>(view.buf) + sizeof header;
  const std::string_view rest = std::string_view(static_cast<const char*>(view.buf), view.len)
                                    .substr(sizeof header + header.piece_bytes);
  py::list values;
  std::vector<at::Tensor> large;
  for (const Piece& piece : read_manifest(rest.substr(0, header.manifest_bytes))) {
    const py::object value = piece.copy_from(buffer);
    values.append(value);
    if (piece.bytes >= kAlwaysFreshBytes && is_tensor(value))
      large.push_back(THPVariable_Unpack(value.ptr()));
  }
  if (more_follow && !large.empty()) size_host_reserve(large);
  return py::make_tuple(py::bytes(rest.substr(header.manifest_bytes)), values);
}

// For counters that several processes update in one shared mapping.
py::object add_to_counter(py::handle counters, int64_t index, int64_t amount) {
  const BufferView view(counters, PyBUF_WRITABLE);
  if (index < 0 || (index + 1) * 8 > view.len) throw py::index_error();
  int64_t* counter = static_cast<int64_t*>(view.buf) + index;
  return py::int_(__atomic_add_fetch(counter, amount, __ATOMIC_RELAXED));
}

}  // namespace

void bind_records(py::module_& module) {
  using namespace py::literals;
  module.def("write_record", &write_record, "payload"_a, "skeleton"_a);
  module.def("read_record", &read_record, "record"_a, "more_follow"_a);
  module.def("add_to_counter", &add_to_counter, "counters"_a, "index"_a, "amount"_a);
}

}  // namespace ddpsync
