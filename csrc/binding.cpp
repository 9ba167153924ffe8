#include <torch/csrc/Exceptions.h>

#include "core/gpu.h"
#include "python.h"

namespace ddpsync {
void bind_random(py::module_& module);
}  // namespace ddpsync

PYBIND11_MODULE(_C, module) {
  using namespace ddpsync;
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      py::set_error(py::module_::import("ddpsync.errors").attr("DdpsyncError"), error.what());
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(thrown);  // keeps torch.OutOfMemoryError what it is
    }
  });
  module.attr("HAS_CUDA_KERNEL") = gpu::kHasKernel;
  bind_tree(module);
  bind_trim(module);
  bind_channel(module);
  bind_broadcast(module);
  bind_all_reduce(module);
  bind_random(module);
  bind_payload(module);
  bind_transport(module);
  bind_records(module);
  bind_entries(module);
}
