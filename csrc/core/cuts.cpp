#include "core/cuts.h"

#include <c10/util/StringUtil.h>

#include <map>

namespace ddpsync {
namespace {

// A tensor that must have the batch's number of cycles, or one.
struct Claim {
  Leaf* leaf;
  int64_t dim, cycles;

  Claim(Leaf* leaf, int64_t dim, int64_t cycles) : leaf(leaf), dim(dim), cycles(cycles) {}
};
using Claims = c10::SmallVector<Claim, 16>;

std::string skip_hint(const Tree& tree, const Leaf& leaf) {
  return "If it has no recycling dimension, add " + tree.name(leaf.node) + " to skip=.";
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
  fail("leaf ", tree.name(odd.leaf->node), " of shape ", odd.leaf->tensor->sizes(), " has size ",
       odd.cycles, " in dim ", rules.dim, ", but ", tree.name(usual->leaf->node), " has ",
       usual->cycles, " cycles. ", skip_hint(tree, *odd.leaf));
}

// The leading size that the claims with cycles share, or -1. Vectors have no say in it.
int64_t shared_leading_size(const Claims& claims) {
  const auto has_say = [](const Claim& claim) { return claim.leaf->tensor->dim() > 1; };
  const bool has_cycles = std::any_of(claims.begin(), claims.end(), [&](const Claim& claim) {
    return has_say(claim) && claim.cycles != 1;
  });
  int64_t size = -1;
  for (const Claim& claim : claims) {
    if (!has_say(claim) || (has_cycles && claim.cycles == 1)) continue;
    const int64_t leading = claim.leaf->tensor->sizes()[0];
    if (claim.dim == 0 || (size >= 0 && leading != size)) return -1;
    size = leading;
  }
  return size;
}

// Refuses a batch whose `dim` is too short, or is more likely something else than its cycles.
void check_cycles(const Tree& tree, const Claim& claim, const Rules& rules) {
  const auto refuse = [&](const auto&... rest) {
    fail("leaf ", tree.name(claim.leaf->node), " of shape ", claim.leaf->tensor->sizes(), " holds ",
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
    }
  }
  if (rules.keep == 0) return;

  Claims claims, properties;
  c10::SmallVector<Leaf*, 4> vectors;
  claims.reserve(leaves.size());
  const auto add_claim = [&](Leaf& leaf) {
    const at::Tensor& tensor = *leaf.tensor;
    const bool is_property = rules.properties && tree.is_under(leaf.node, rules.properties);
    const int64_t rank = tensor.dim();
    const int64_t dim = rules.dim < 0 ? rules.dim + rank : rules.dim;
    if (dim >= 0 && dim < rank) {
      (is_property ? properties : claims).emplace_back(&leaf, dim, tensor.sizes()[dim]);
    } else if (rank > 0 && !is_property) {
      fail("leaf ", tree.name(leaf.node), " of shape ", tensor.sizes(), " has no dim ", rules.dim,
           ". ", skip_hint(tree, leaf));
    }
  };
  for (Leaf& leaf : leaves) {
    if (tree[leaf.node].skipped) continue;
    if (leaf.tensor->is_nested() || leaf.tensor->layout() != at::kStrided) {
      fail("leaf ", tree.name(leaf.node), " is a sparse or nested tensor, which cannot be sliced. ",
           skip_hint(tree, leaf));
    }
    leaf.is_static = true;
    leaf.tensor->dim() == 1 ? vectors.push_back(&leaf) : add_claim(leaf);
  }
  // A vector with one entry a sample, such as the labels, has no cycles even if it is as long.
  batch_size = shared_leading_size(claims);
  for (Leaf* vector : vectors) {
    const int64_t length = vector->tensor->sizes()[0];
    if (length != batch_size && length != rules.batch_size) add_claim(*vector);
  }
  if (claims.empty()) {
    fail(
        "the batch holds no tensors to trim. Pass a tree of tensors (mappings, lists, tuples, "
        "dataclasses) with a recycling dimension, and check that skip= does not cover them all. If "
        "the batch has no cycles, pass Spec(..., recycles=None).");
  }

  cycles = agreed_cycles(tree, claims, rules);
  const Claim& first = *std::find_if(claims.begin(), claims.end(),
                                     [&](const Claim& claim) { return claim.cycles == cycles; });
  check_cycles(tree, first, rules);
  device = first.leaf->tensor->device();
  // A vector of cycles shows that the leading dimension of the others is no batch.
  for (const Claim& claim : claims) {
    if (claim.leaf->tensor->dim() == 1 && claim.cycles != 1) batch_size = -1;
  }
  for (const Claim& claim : properties) {
    if (claim.cycles == cycles || rules.expects(claim.cycles)) claims.push_back(claim);
  }
  for (const Claim& claim : claims) {
    claim.leaf->is_static = claim.cycles == 1;
    claim.leaf->cut.emplace(Cut{claim.dim, std::min(claim.cycles, rules.keep)});
  }
}

}  // namespace ddpsync
