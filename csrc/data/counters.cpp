// Counters that several processes update in one shared mapping.
#include <pybind11/pybind11.h>

#include <cstdint>

namespace py = pybind11;

namespace ddpsync {

void bind_counters(py::module_& module) {
  module.def("add_to_counter", [](const py::buffer& counters, int64_t index, int64_t amount) {
    const py::buffer_info memory = counters.request(/*writable=*/true);
    if (index < 0 || (index + 1) * 8 > memory.size * memory.itemsize) throw py::index_error();
    return __atomic_add_fetch(static_cast<int64_t*>(memory.ptr) + index, amount, __ATOMIC_RELAXED);
  });
}

}  // namespace ddpsync
