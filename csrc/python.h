// What the files that face Python have in common.
#pragma once

#include <pybind11/numpy.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <string>
#include <string_view>

#include "error.h"

namespace ddpsync {

// Each area adds its own names to the module.
void bind_tree(py::module_& module);
void bind_trim(py::module_& module);
void bind_channel(py::module_& module);
void bind_broadcast(py::module_& module);
void bind_all_reduce(py::module_& module);
void bind_payload(py::module_& module);
void bind_transport(py::module_& module);
void bind_records(py::module_& module);
void bind_entries(py::module_& module);

// Takes over the new reference that a CPython call returned.
inline py::object steal(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

// What the extension uses of Python's libraries.
struct Library {
  static py::handle imported(const char* module, const char* name) {
    return py::object(py::module_::import(module).attr(name)).release();
  }

  py::handle mapping = imported("collections.abc", "Mapping");
  py::handle mutable_mapping = imported("collections.abc", "MutableMapping");
  py::handle copy = imported("copy", "copy"), deepcopy = imported("copy", "deepcopy");
  py::handle fields = imported("dataclasses", "fields");
  py::handle dumps = imported("pickle", "dumps"), loads = imported("pickle", "loads");
  py::handle number = imported("numbers", "Number"), numpy_scalar = imported("numpy", "generic");
};

inline const Library& library() {
  // Not a guarded static: an import may release the GIL while another thread waits on the guard.
  static const Library* instance = nullptr;
  if (!instance) instance = new Library;
  return *instance;
}

inline py::object wrap(at::Tensor&& tensor) {
  return steal(THPVariable_Wrap(std::move(tensor)));
}

inline bool is_tensor(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

// The `batch_sizes` of a PackedSequence, which torch wants on the CPU. Null for any other object.
inline PyObject* host_only_part(py::handle object) {
  const bool is_packed = PyTuple_Check(object.ptr()) && PyTuple_GET_SIZE(object.ptr()) > 1 &&
                         std::string_view(Py_TYPE(object.ptr())->tp_name) == "PackedSequence";
  return is_packed ? PyTuple_GET_ITEM(object.ptr(), 1) : nullptr;
}

inline std::string type_name(py::handle object) {
  return Py_TYPE(object.ptr())->tp_name;
}

}  // namespace ddpsync
