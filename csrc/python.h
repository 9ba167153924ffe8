// What the files that face Python have in common.
#pragma once

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <string>
#include <string_view>

#include "error.h"

namespace ddpsync {

// Each area adds its own names to the module.
void bind_trim(py::module_& module);
void bind_broadcast(py::module_& module);
void bind_transport(py::module_& module);

// Takes over the new reference that a CPython call returned.
inline py::object steal(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

inline py::object wrap(at::Tensor&& tensor) {
  return steal(THPVariable_Wrap(std::move(tensor)));
}

inline bool is_tensor(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

inline std::string type_name(py::handle object) {
  return Py_TYPE(object.ptr())->tp_name;
}

}  // namespace ddpsync
