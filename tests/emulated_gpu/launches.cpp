// The calls by which nvcc's host code registers and launches a kernel.
#include <unordered_map>
#include <vector>

#include "state.h"

using namespace emulator;

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};
thread_local std::vector<Configuration> configurations;

// The mangled name of each kernel.
std::unordered_map<const void*, const char*>& kernels() {
  static auto& names = *new std::unordered_map<const void*, const char*>;
  return names;
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  return new void*;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  Lock lock = locked();
  kernels()[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configurations.push_back({grid, block, shared, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* on) {
  const Configuration last = configurations.back();
  *grid = last.grid, *block = last.block, *shared = last.shared, *on = last.stream;
  configurations.pop_back();
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  ENTER(true);
  Lock lock = locked();
  const std::string name = kernels().count(function) ? kernels()[function] : "?";
  lock.unlock();
  Work work = find_kernel(name, grid, block, arguments);
  if (!work) {
    say("the kernel " + name + " is not emulated");
    return fail(cudaErrorNotSupported);
  }
  if (grid.x == 0 || grid.x >> 31 || block.x == 0 || block.x > 1024)
    return fail(cudaErrorInvalidConfiguration);
  return launch(stream, name.find("ddpsync_pack") == name.npos ? name : "ddpsync_pack", work);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

}  // extern "C"
