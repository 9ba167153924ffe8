// Host memory for packed tensors.
//
// A fresh page costs several times more to fault in than to fill, and malloc returns large blocks
// to the system at once. So freed blocks wait here for the next pack, as in torch's CUDA allocator.
// They add up to at most twice the largest recent pack.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace ddpsync {

at::Allocator* host_allocator();

// Records a pack, whose size bounds the memory that waits.
void size_host_reserve(size_t bytes);
void size_host_reserve(const std::vector<at::Tensor>& packed);

}  // namespace ddpsync
