// The emulated GPUs, as kernels, operators and NCCL see them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <string>

namespace emulator {

using Work = std::function<void()>;
enum Access { kRead, kWrite };

// Queues `work`, to be run late. Fails, as a launch does, if the stream is not the current GPU's.
cudaError_t launch(cudaStream_t stream, std::string name, Work work);

// For queued work: where the host finds these bytes. It ends the process unless they are
// on the stream's GPU, or if another stream has used them with nothing to order the two.
std::byte* touch(const void* address, size_t bytes, Access access);

// The same place, with no checks. Null if the address is neither pinned nor on a GPU.
std::byte* peek(const void* address);

// The current GPU's number before CUDA_VISIBLE_DEVICES was applied.
int physical_device();

// What a launch of the kernel with this mangled name does. Empty if it is not emulated.
Work find_kernel(const std::string& name, dim3 grid, dim3 block, void** arguments);

void say(const std::string& message);
[[noreturn]] void die(const std::string& message);

}  // namespace emulator
