#include "core/contents.h"

namespace ddpsync {
namespace {

// Tells apart keys that read alike, such as 1 and "1".
std::string exact_path(Tree& tree, int index) {
  if (index == 0) return {};
  const Tree::Node& node = tree[index];
  return exact_path(tree, node.parent) + (node.key ? std::string(py::repr(node.key)) : "[]");
}

}  // namespace

Contents::Contents(Tree& tree, c10::function_ref<std::string(int)> describe) {
  std::vector<std::pair<std::string, int>> lines;
  for (int i = 0; i < tree.size(); ++i) {
    if (tree[i].kind == Tree::Kind::kLeaf)
      lines.emplace_back(tree.name(i) + " (" + describe(i) + ")\n", i);
  }
  std::sort(lines.begin(), lines.end(), [&](const auto& a, const auto& b) {
    if (a.first != b.first) return a.first < b.first;
    return exact_path(tree, a.second) < exact_path(tree, b.second);
  });
  for (const auto& [line, i] : lines) {
    layout += line;
    leaves.push_back(i);
  }
}

const at::Tensor& dense_tensor(Tree& tree, int index) {
  const at::Tensor& leaf = THPVariable_Unpack(tree[index].value.ptr());
  if (leaf.is_nested() || leaf.layout() != at::kStrided || leaf.is_quantized() || leaf.is_meta()) {
    fail("leaf ", tree.name(index),
         " is a sparse, nested, quantized or meta tensor. Pass a dense one.");
  }
  if (std::string_view(Py_TYPE(tree[index].value.ptr())->tp_name) == "DTensor")
    fail("leaf ", tree.name(index), " is a DTensor. Pass its to_local() or full_tensor().");
  return leaf;
}

std::string describe_array(std::string kind, at::IntArrayRef sizes) {
  kind += " [";
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    (kind += dim ? ", " : "") += std::to_string(sizes[dim]);
  return kind + "]";
}

}  // namespace ddpsync
