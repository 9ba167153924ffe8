// Decides which leaves of a tree have a recycling dimension, and checks that they agree on it.
#pragma once

#include <forward_list>

#include "core/pack.h"
#include "core/tree.h"

namespace ddpsync {

// A Source as a leaf of a tree: a stack or a cut whose copy is put off, so that a batch's bytes
// move only once.
struct Deferred {
  Source source;
  bool reached = false;  // whether a walk has come across it

  static Deferred* from(py::handle leaf);
  inline static PyTypeObject* type = nullptr;
};

struct Rules {
  int64_t dim;
  int64_t keep;  // 0 trims nothing
  // The numbers of cycles that the spec expects. Leaves at `keep` may stand beside such leaves.
  c10::SmallVector<int64_t, 3> expected;
  bool refuses_others;
  int64_t batch_size;  // -1 unless the caller has stacked the batch itself
  // Root keys of properties. Their tensors are cut if they have the batch's cycles, else left.
  py::handle properties;

  bool expects(int64_t cycles) const {
    return std::find(expected.begin(), expected.end(), cycles) != expected.end();
  }
};

// The shape of a tensor in a lazy stack, as the stack shows it.
struct StackedShape {
  c10::DimVector sizes;
  c10::DimVector own_dims;  // the tensor's dimension for each; -1 for those of the stack
};

struct Leaf {
  int node;
  const at::Tensor* tensor;  // null for a numpy array
  Deferred* deferred;
  at::IntArrayRef sizes;  // those that `dim` refers to
  const StackedShape* stacked = nullptr;
  std::optional<Cut> cut;  // of a static leaf, its one cycle
  bool is_static = false;  // not skipped, yet without cycles to drop

  Leaf(int node, const at::Tensor* tensor, Deferred* deferred)
      : node(node), tensor(tensor), deferred(deferred) {}
};

struct Cuts {
  c10::SmallVector<Leaf, 16> leaves;  // all tensors, skipped ones too
  std::vector<Leaf> arrays;           // the numeric ones
  int64_t cycles = 0;                 // how many the batch holds
  int64_t batch_size = -1;            // the leading size that the trimmed leaves share, if any
  std::optional<at::Device> device;   // of the first trimmed leaf

  Cuts(Tree& tree, const Rules& rules);

 private:
  void measure(const Tree& tree, Leaf& leaf);
  void add_stack_dims(const Tree& tree, Leaf& leaf);

  std::forward_list<StackedShape> stacked_shapes_;
};

}  // namespace ddpsync
