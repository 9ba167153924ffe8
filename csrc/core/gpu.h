// Connects the kernel in copy/ to torch's streams and allocator.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <vector>

#include "copy/job.h"

namespace ddpsync::gpu {

#ifdef DDPSYNC_CUDA
constexpr bool kHasKernel = true;
#else
constexpr bool kHasKernel = false;
#endif

// These two may be called only if kHasKernel.
at::Allocator* allocator();
// Launches the kernel on the current stream, with no host wait. Each job's planes must be adjacent.
void copy(const std::vector<CopyJob>& jobs, at::Device device);

c10::Stream current_stream(at::Device device);

// A stream that does not wait for the caller's queued kernels. Each purpose has its own, so that a
// message never queues behind a batch.
enum class Purpose { kUploads, kMessages };
c10::Stream side_stream(at::Device device, Purpose purpose);

// Tells torch's allocator that `stream` uses the tensor's memory.
void record_use(const at::Tensor& tensor, c10::Stream stream);

}  // namespace ddpsync::gpu
