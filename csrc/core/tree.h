// A batch taken apart into leaves and put together again, with types and order kept.
#pragma once

#include <c10/util/SmallVector.h>

#include <map>
#include <optional>
#include <vector>

#include "python.h"

namespace ddpsync {

class Tree {
 public:
  // A kCustom node is opened and rebuilt by ddpsync/core/containers.py.
  enum class Kind : uint8_t { kLeaf, kDict, kMapping, kList, kTuple, kDataclass, kCustom };

  struct Node {
    py::object value;
    py::object key;  // null in sequences and at the root
    int parent;
    int position;  // among its siblings
    int end;       // one past its last descendant
    Kind kind;
    bool skipped;
    int8_t batch_dims = -1;  // of a TensorDict
    int8_t stack_dim = -1;   // of a lazy stack, whose children are its members
    py::object replacement;  // of a leaf; null keeps its value
  };

  // Leaves at or below a path that matches a pattern in the tuple `skip` are marked skipped.
  explicit Tree(py::handle root, py::handle skip = {});

  int size() const { return static_cast<int>(nodes_.size()); }
  Node& operator[](int index) { return nodes_[index]; }
  const Node& operator[](int index) const { return nodes_[index]; }
  bool is_mapping() const;
  bool has_tensordicts() const;
  bool is_in_custom(int index) const;
  // How many children a custom node has.
  int64_t width(int index) const { return py::len(opened_.at(index).attr("values")); }

  // Such as "a/0/b". skip= sees a lazy stack as one TensorDict, without its members' numbers.
  std::string path(int index, bool for_skip = false) const;
  // The path as an error shows it.
  std::string name(int index) const;
  // Whether the node lies under a key of the root mapping that `keys` contains.
  bool is_under(int index, py::handle keys) const;

  // The leaves, other than tensors, that have a `to` method.
  std::vector<int> movables() const;
  // Replaces those by moved copies, and has TensorDicts record the device when they are rebuilt.
  void move_objects(at::Device device);

  // A copy with the leaves' replacements, and with the dict `extra` written into the root mapping.
  py::object rebuild(py::handle extra = {}) const { return rebuild(0, extra); }
  // Writes `extra` into what rebuild() has made of a custom root.
  py::object write(py::object rebuilt, py::handle extra) const;

 private:
  void visit(py::handle value, py::handle key, int parent, int position, int depth);
  Kind open(int index);
  void visit_children(int index, int depth);
  // Turns an exception of the code that handles a node into an error that names the node.
  template <class Call>
  py::object attempt(int index, const char* what, const char* fix, Call call) const;
  [[noreturn]] void refuse_depth() const;
  bool is_member(const Node& node) const { return nodes_[node.parent].stack_dim >= 0; }
  bool matches_skip() const;
  py::object rebuild(int index, py::handle extra) const;
  py::list rebuild_children(int index) const;

  c10::SmallVector<Node, 16> nodes_;  // depth first
  c10::SmallVector<std::string_view, 2> skip_;
  bool skip_has_wildcards_ = false;
  std::map<int, py::object> opened_;  // the Container of each custom node
  std::optional<at::Device> device_;
  PyTypeObject* leaf_type_ = nullptr;  // the last that Python called a leaf, as asking it is slow
  std::string path_;                   // of the node being visited
};

}  // namespace ddpsync
