#include "data/payload.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/Exceptions.h>

#include "core/cuts.h"

namespace ddpsync {
namespace {

constexpr int64_t kShortestBytes = 4096;

// Of an array of numbers: its dtype's number, inverted if the bytes are swapped.
std::optional<int> array_type(py::handle value) {
  if (std::strcmp(Py_TYPE(value.ptr())->tp_name, "numpy.ndarray") != 0) return std::nullopt;
  constexpr int kLastNumeric = 16, kHalf = 23;
  const py::dtype dtype = py::reinterpret_borrow<py::array>(value).dtype();
  const int number = dtype.num();
  if (number > kLastNumeric && number != kHalf) return std::nullopt;
  if (dtype.is(py::dtype(number))) return number;
  if (!dtype.attr("metadata").is_none()) return std::nullopt;
  return dtype.attr("isnative").cast<bool>() ? number : ~number;
}

// A pickler's persistent_id is asked about every number and string, and pybind11's dispatch would
// triple the time to pickle them. So this one is a plain builtin.
PyObject* persistent_id(PyObject* payload, PyObject* value) {
  if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyUnicode_CheckExact(value)) {
    Py_RETURN_NONE;
  }
  HANDLE_TH_ERRORS
  return py::handle(payload).cast<Payload&>().take(value).release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace

py::object Piece::array_over(std::byte* data, py::handle owner) const {
  py::dtype dtype(static_cast<int>(type < 0 ? ~type : type));
  if (type < 0) dtype = dtype.attr("newbyteorder")();
  return py::array(dtype, sizes, strides, data, owner);
}

std::pair<py::object, std::byte*> Piece::allocate() const {
  py::object value;
  void* data = nullptr;
  if (is_tensor()) {
    at::Tensor tensor =
        bytes < kAlwaysFreshBytes
            ? at::Tensor(at::detail::empty_strided_cpu(sizes, strides, at::ScalarType(type)))
            : ddpsync::allocate(layout(), at::kCPU);
    data = bytes_of(tensor);
    value = wrap(std::move(tensor));
  } else if (kind == Kind::kArray) {
    value = array_over(nullptr, {});
    data = py::reinterpret_borrow<py::array>(value).mutable_data();
  } else {
    value = steal(PyBytes_FromStringAndSize(nullptr, bytes));
    data = PyBytes_AS_STRING(value.ptr());
  }
  return {std::move(value), static_cast<std::byte*>(data)};
}

py::object Piece::copy_from(const std::byte* buffer) const {
  auto made = allocate();
  copy_from_memory(buffer + offset, made.second, bytes);
  return std::move(made.first);
}

bool is_plain_on_host(py::handle value) {
  if (Py_TYPE(value.ptr()) != reinterpret_cast<PyTypeObject*>(THPVariableClass)) return false;
  const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
  return tensor.is_cpu() && is_plain(tensor);
}

std::optional<Payload::Item> Payload::item_for(py::handle value) {
  Item item{{}, py::reinterpret_borrow<py::object>(value), {}, {}, nullptr};
  const Deferred* deferred = Deferred::from(value);
  if (deferred || (is_plain_on_host(value) && !value.is(left_on_host_))) {
    item.source = deferred ? deferred->source : Source{THPVariable_Unpack(value.ptr()), {}, {}};
    const Layout layout = item.source.layout();
    item.piece = {Piece::Kind::kTensor,
                  static_cast<int64_t>(layout.dtype),
                  bytes,
                  layout.bytes(),
                  layout.sizes,
                  layout.strides};
  } else if (const std::optional<int> type = array_type(value)) {
    auto array = py::reinterpret_borrow<py::array>(value);
    if (!(array.flags() & (py::array::c_style | py::array::f_style))) array = array.attr("copy")();
    item.piece = {Piece::Kind::kArray,
                  *type,
                  bytes,
                  array.nbytes(),
                  c10::DimVector(array.shape(), array.shape() + array.ndim()),
                  c10::DimVector(array.strides(), array.strides() + array.ndim())};
    item.data = array.data();
    item.dense = std::move(array);
  } else if (PyBytes_CheckExact(value.ptr()) && PyBytes_GET_SIZE(value.ptr()) >= kShortestBytes) {
    item.piece = {Piece::Kind::kBytes, 0, bytes, PyBytes_GET_SIZE(value.ptr()), {}, {}};
    item.data = PyBytes_AS_STRING(value.ptr());
  } else {
    return std::nullopt;
  }
  return item;
}

py::object Payload::take(py::handle value) {
  if (const auto known = numbers_.find(value.ptr()); known != numbers_.end()) {
    return py::int_(known->second);
  }
  std::optional<Item> item = item_for(value);
  if (!item) {
    if (PyObject* part = host_only_part(value)) left_on_host_ = part;
    has_other_tensors |= is_tensor(value);
    return py::none();
  }
  bytes += aligned(item->piece.bytes);
  untrimmed_bytes +=
      aligned(item->source.tensor.defined() ? item->source.tensor.nbytes() : item->piece.bytes);
  numbers_[value.ptr()] = items_.size();
  items_.push_back(std::move(*item));
  return py::int_(items_.size() - 1);
}

py::list Payload::find_movables(py::handle batch) {
  const Tree tree(batch);
  py::list movables;
  for (const int i : tree.movables()) movables.append(tree[i].value);
  has_other_tensors |= !movables.empty() || tree.has_tensordicts();  // those record their device
  return movables;
}

void Payload::keep_on_host() {
  for (Item& item : items_) {
    if (item.piece.is_tensor()) item.piece.kind = Piece::Kind::kHostTensor;
  }
}

std::string Payload::manifest() const {
  std::vector<int64_t> words;
  for (const Item& item : items_) {
    const Piece& piece = item.piece;
    words.insert(words.end(), {static_cast<int64_t>(piece.kind), piece.type, piece.offset,
                               piece.bytes, static_cast<int64_t>(piece.sizes.size())});
    words.insert(words.end(), piece.sizes.begin(), piece.sizes.end());
    words.insert(words.end(), piece.strides.begin(), piece.strides.end());
  }
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

Pieces read_manifest(std::string_view manifest) {
  const auto next = [&manifest] {
    int64_t word = 0;
    manifest.remove_prefix(manifest.copy(reinterpret_cast<char*>(&word), sizeof word));
    return word;
  };
  Pieces pieces;
  while (!manifest.empty()) {
    Piece& piece = pieces.emplace_back();
    piece.kind = static_cast<Piece::Kind>(next());
    for (int64_t* field : {&piece.type, &piece.offset, &piece.bytes}) *field = next();
    const int64_t rank = next();
    std::generate_n(std::back_inserter(piece.sizes), rank, next);
    std::generate_n(std::back_inserter(piece.strides), rank, next);
  }
  return pieces;
}

void Payload::Item::add_to(Copies& copies, std::byte* to) const {
  if (piece.is_tensor()) return copies.add(source, piece.layout(), to);
  copies.add(plain_copy(static_cast<const std::byte*>(data), to, piece.bytes));
}

Copies Payload::copies_to(std::byte* buffer) const {
  Copies copies;
  for (const Item& item : items_) item.add_to(copies, buffer + item.piece.offset);
  return copies;
}

py::list Payload::copy_pieces() const {
  py::list values;
  Copies copies;
  for (const Item& item : items_) {
    const auto [value, to] = item.piece.allocate();
    values.append(value);
    item.add_to(copies, to);
  }
  copies.run_on_this_thread();
  return values;
}

void bind_payload(py::module_& module) {
  static PyMethodDef take{"take", persistent_id, METH_O, nullptr};
  py::class_<Payload>(module, "Payload")
      .def(py::init())
      .def_property_readonly(
          "take", [](py::handle self) { return steal(PyCFunction_New(&take, self.ptr())); })
      .def("copy_pieces", &Payload::copy_pieces)
      .def("find_movables", &Payload::find_movables, py::arg("tree"))
      .def("keep_on_host", &Payload::keep_on_host)
      .def_readonly("bytes", &Payload::bytes)
      .def_readonly("has_other_tensors", &Payload::has_other_tensors);
  const auto reusable_bytes = [](int64_t count) {
    return wrap(allocate({{count}, {1}, at::kByte}, at::kCPU));
  };
  module.def("reusable_bytes", reusable_bytes, py::arg("count"));
}

}  // namespace ddpsync
