// The leaves of a tree as the ranks compare them before they use each other's values.
#pragma once

#include <c10/util/FunctionRef.h>

#include "core/tree.h"

namespace ddpsync {

// The most bytes of values that one call brings to a rank.
constexpr int64_t kMostReceivedBytes = 16 << 20;

struct Contents {
  // `describe` gives the words for a leaf on which the ranks must agree, or throws.
  Contents(Tree& tree, c10::function_ref<std::string(int)> describe);

  // In order of their paths, as ranks may fill a dict in different orders.
  std::vector<int> leaves;
  // One line for each of them.
  std::string layout;
};

// The tensor at a leaf. It is an error if its bytes cannot be read.
const at::Tensor& dense_tensor(Tree& tree, int index);

// Such as "Float tensor [2, 3]".
std::string describe_array(std::string kind, at::IntArrayRef sizes);

}  // namespace ddpsync
