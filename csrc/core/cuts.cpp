#include "core/cuts.h"

#include <c10/util/StringUtil.h>

#include <cstring>
#include <map>
#include <numeric>

namespace ddpsync {
namespace {

// A leaf that must have the batch's number of cycles, or one.
struct Claim {
  Leaf* leaf;
  int64_t dim, cycles;

  Claim(Leaf* leaf, int64_t dim, int64_t cycles) : leaf(leaf), dim(dim), cycles(cycles) {}
};
using Claims = c10::SmallVector<Claim, 16>;

std::string skip_hint(const Tree& tree, const Leaf& leaf) {
  return "If it has no recycling dimension, add '" + tree.path(leaf.node, /*for_skip=*/true) +
         "' to skip=.";
}

bool is_numeric_array(py::handle value) {
  return py::isinstance<py::array>(value) &&
         std::strchr("biufc", py::reinterpret_borrow<py::array>(value).dtype().kind());
}

// Whether a vector lies along the batch dimension of its TensorDict.
bool is_along_batch(const Tree& tree, const Leaf& vector) {
  if (vector.stacked) return true;
  const int parent = tree[vector.node].parent;
  return parent >= 0 && tree[parent].batch_dims == 1 &&
         static_cast<int64_t>(py::len(tree[parent].value)) == vector.sizes[0];
}

void set_cut(const Tree& tree, const Claim& claim, const Rules& rules) {
  Leaf& leaf = *claim.leaf;
  leaf.is_static = claim.cycles == 1;
  const int64_t dim = leaf.stacked ? leaf.stacked->own_dims[claim.dim] : claim.dim;
  if (dim >= 0) {
    leaf.cut.emplace(Cut{dim, std::min(claim.cycles, rules.keep)});
  } else if (!leaf.is_static) {
    fail("dim ", rules.dim, " of leaf ", tree.name(leaf.node),
         " is the one in which its TensorDict is stacked lazily. Stack the cycles with "
         "torch.stack, or call contiguous() on the stack.");
  }
}

// The number of cycles that the claims agree on.
int64_t agreed_cycles(const Tree& tree, const Claims& claims, const Rules& rules) {
  const bool may_mix = std::any_of(claims.begin(), claims.end(), [&](const Claim& claim) {
    return claim.cycles > rules.keep && rules.expects(claim.cycles);
  });
  const auto counts = [&](const Claim& claim) {
    return claim.cycles != 1 && !(may_mix && claim.cycles == rules.keep);
  };
  const auto first = std::find_if(claims.begin(), claims.end(), counts);
  if (first == claims.end()) return 1;
  const auto differs_from = [&](int64_t cycles) {
    return std::find_if(first, claims.end(), [&](const Claim& claim) {
      return counts(claim) && claim.cycles != cycles;
    });
  };
  if (differs_from(first->cycles) == claims.end()) return first->cycles;

  // Blame a leaf that departs from the spec's length, or else from the majority.
  std::map<int64_t, size_t> votes;
  for (const Claim& claim : claims) votes[claim.cycles] += counts(claim);
  const Claim* usual = first;
  for (const Claim& claim : claims) {
    if (may_mix ? counts(claim) && rules.expects(claim.cycles)
                : votes[claim.cycles] > votes[usual->cycles])
      usual = &claim;
  }
  const Claim& odd = *differs_from(usual->cycles);
  fail("leaf ", tree.name(odd.leaf->node), " of shape ", odd.leaf->sizes, " has size ", odd.cycles,
       " in dim ", rules.dim, ", but ", tree.name(usual->leaf->node), " has ", usual->cycles,
       " cycles. ", skip_hint(tree, *odd.leaf));
}

// The leading size that the claims with cycles share, or -1. Vectors have no say in it.
int64_t shared_leading_size(const Claims& claims) {
  const auto has_say = [](const Claim& claim) { return claim.leaf->sizes.size() > 1; };
  const bool has_cycles = std::any_of(claims.begin(), claims.end(), [&](const Claim& claim) {
    return has_say(claim) && claim.cycles != 1;
  });
  int64_t size = -1;
  for (const Claim& claim : claims) {
    if (!has_say(claim) || (has_cycles && claim.cycles == 1)) continue;
    const int64_t leading = claim.leaf->sizes[0];
    if (claim.dim == 0 || (size >= 0 && leading != size)) return -1;
    size = leading;
  }
  return size;
}

// Refuses a batch whose `dim` is too short, or is more likely something else than its cycles.
void check_cycles(const Tree& tree, const Claim& claim, const Rules& rules) {
  const auto refuse = [&](const auto&... rest) {
    fail("leaf ", tree.name(claim.leaf->node), " of shape ", claim.leaf->sizes, " holds ",
         claim.cycles, " cycles in dim ", rules.dim, ", but ", rest...);
  };
  const bool is_expected =
      !rules.refuses_others || claim.cycles == rules.keep || rules.expects(claim.cycles);
  if (!is_expected) {
    refuse("the spec expects ", c10::Join(" or ", rules.expected),
           ". If that dimension does hold "
           "cycles, give the count that range or pass Spec(..., cycles=",
           claim.cycles,
           "), and "
           "replace any loader that has already trimmed the batch (as OpenFoldDataLoader does). If "
           "the batch has no cycles, pass Spec(..., recycles=None).");
  }
  if (claim.cycles < rules.keep) {
    refuse(rules.keep,
           " are to be kept. Build every cycle or lower the count; if a loader has "
           "already trimmed the batch (as OpenFoldDataLoader does), replace that loader.");
  }
}

}  // namespace

Deferred* Deferred::from(py::handle leaf) {
  return Py_TYPE(leaf.ptr()) == type ? leaf.cast<Deferred*>() : nullptr;
}

inline void Cuts::measure(const Tree& tree, Leaf& leaf) {
  if (!leaf.tensor) {
    const auto array = py::reinterpret_borrow<py::array>(tree[leaf.node].value);
    leaf.sizes = at::IntArrayRef(array.shape(), array.ndim());
    return;
  }
  if (leaf.tensor->is_nested() || leaf.tensor->layout() != at::kStrided) {
    fail("leaf ", tree.name(leaf.node), " is a sparse or nested tensor, which cannot be sliced. ",
         skip_hint(tree, leaf));
  }
  leaf.sizes = leaf.tensor->sizes();
  if (leaf.node > 0 && tree[tree[leaf.node].parent].batch_dims >= 0) add_stack_dims(tree, leaf);
}

void Cuts::add_stack_dims(const Tree& tree, Leaf& leaf) {
  StackedShape* shape = nullptr;
  for (int i = tree[leaf.node].parent; i >= 0 && tree[i].batch_dims >= 0; i = tree[i].parent) {
    const int dim = tree[i].stack_dim;
    if (dim < 0 || dim > static_cast<int>(leaf.sizes.size())) continue;
    if (!shape) {
      leaf.stacked = shape = &stacked_shapes_.emplace_front();
      shape->sizes.assign(leaf.sizes.begin(), leaf.sizes.end());
      shape->own_dims.resize(leaf.sizes.size());
      std::iota(shape->own_dims.begin(), shape->own_dims.end(), 0);
    }
    shape->sizes.insert(shape->sizes.begin() + dim, tree.width(i));
    shape->own_dims.insert(shape->own_dims.begin() + dim, -1);
    leaf.sizes = shape->sizes;
  }
}

Cuts::Cuts(Tree& tree, const Rules& rules) {
  leaves.reserve(tree.size());
  for (int i = 0; i < tree.size(); ++i) {
    const py::handle value = tree[i].value;
    if (is_tensor(value)) {
      if (i > 0 && host_only_part(tree[tree[i].parent].value) == value.ptr()) continue;
      leaves.emplace_back(i, &THPVariable_Unpack(value.ptr()), nullptr);
    } else if (Deferred* deferred = Deferred::from(value)) {
      deferred->reached = true;
      leaves.emplace_back(i, &deferred->source.tensor, deferred);
    } else if (tree[i].kind == Tree::Kind::kLeaf && rules.keep > 0 && is_numeric_array(value)) {
      arrays.emplace_back(i, nullptr, nullptr);
    }
  }
  if (rules.keep == 0) return;

  // Properties and arrays are cut if they have the batch's cycles, and are otherwise left.
  Claims claims, properties, of_arrays;
  c10::SmallVector<Leaf*, 4> vectors;
  claims.reserve(leaves.size());
  const auto add_claim = [&](Leaf& leaf) {
    const bool is_property = rules.properties && tree.is_under(leaf.node, rules.properties);
    const int64_t rank = leaf.sizes.size();
    const int64_t dim = rules.dim < 0 ? rules.dim + rank : rules.dim;
    if (dim >= 0 && dim < rank) {
      Claims& list = is_property ? properties : leaf.tensor ? claims : of_arrays;
      list.emplace_back(&leaf, dim, leaf.sizes[dim]);
    } else if (rank > 0 && !is_property && leaf.tensor) {
      fail("leaf ", tree.name(leaf.node), " of shape ", leaf.sizes, " has no dim ", rules.dim, ". ",
           skip_hint(tree, leaf));
    }
  };
  const auto add_leaf = [&](Leaf& leaf) {
    if (tree[leaf.node].skipped) return;
    measure(tree, leaf);
    leaf.is_static = true;
    leaf.sizes.size() == 1 ? vectors.push_back(&leaf) : add_claim(leaf);
  };
  for (Leaf& leaf : leaves) add_leaf(leaf);
  for (Leaf& leaf : arrays) add_leaf(leaf);
  // A vector with one entry a sample, such as the labels, has no cycles even if it is as long.
  batch_size = shared_leading_size(claims.empty() ? of_arrays : claims);
  for (Leaf* vector : vectors) {
    const int64_t length = vector->sizes[0];
    if (length == batch_size || length == rules.batch_size) continue;
    if (rules.dim == 0 || !is_along_batch(tree, *vector)) add_claim(*vector);
  }
  if (claims.empty()) claims.swap(of_arrays);  // without tensors, the arrays say how many there are
  if (claims.empty()) {
    fail(
        "the batch holds no tensors to trim. Pass a tree of tensors (mappings, lists, tuples, "
        "dataclasses, pytree nodes) with a recycling dimension, and check that skip= does not "
        "cover them all. If the batch has no cycles, pass Spec(..., recycles=None).");
  }

  cycles = agreed_cycles(tree, claims, rules);
  const Claim& first = *std::find_if(claims.begin(), claims.end(),
                                     [&](const Claim& claim) { return claim.cycles == cycles; });
  check_cycles(tree, first, rules);
  device = first.leaf->tensor ? first.leaf->tensor->device() : at::Device(at::kCPU);
  // A vector of cycles shows that the leading dimension of the others is no batch.
  for (const Claim& claim : claims) {
    if (claim.leaf->sizes.size() == 1 && claim.cycles != 1) batch_size = -1;
  }
  for (const Claim& claim : properties) {
    if (claim.cycles == cycles || rules.expects(claim.cycles)) claims.push_back(claim);
  }
  for (const Claim& claim : of_arrays) {
    // The dataset may have built only the kept cycles of its tensors.
    const bool is_full = cycles == rules.keep && rules.expects(claim.cycles);
    if (claim.cycles == cycles || is_full) claims.push_back(claim);
  }
  for (const Claim& claim : claims) set_cut(tree, claim, rules);
}

}  // namespace ddpsync
