#include "core/tree.h"

#include <fnmatch.h>

namespace ddpsync {
namespace {

using Kind = Tree::Kind;
constexpr int kMaxDepth = 64;
constexpr const char* kUsePlainContainer = "Use a dict, list, tuple or dataclass there.";

// See ddpsync/core/containers.py.
struct {
  py::handle open, write, movable, move;
} hooks;

bool is_scalar(py::handle value) {
  PyObject* object = value.ptr();
  return value.is_none() || PyUnicode_Check(object) || PyLong_Check(object) ||
         PyFloat_Check(object);
}

// The kind of a value that is no custom container.
Kind standard_kind(py::handle value) {
  if (PyList_Check(value.ptr())) return Kind::kList;
  if (PyTuple_Check(value.ptr())) return Kind::kTuple;
  if (py::isinstance(value, library().mapping)) return Kind::kMapping;
  if (py::hasattr(py::type::handle_of(value), "__dataclass_fields__")) return Kind::kDataclass;
  return Kind::kLeaf;
}

std::string_view utf8(py::handle text) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (!data) PyErr_Clear();  // lone surrogates, as in an undecodable file name
  return data ? std::string_view(data, size) : std::string_view();
}

void append_step(std::string& path, const Tree::Node& node) {
  if (!path.empty()) path += '/';
  if (!node.key) {
    path += std::to_string(node.position);
  } else if (const auto text = PyUnicode_Check(node.key.ptr()) ? utf8(node.key) : "";
             !text.empty()) {
    path += text;
  } else {
    path += utf8(py::repr(node.key));
  }
}

py::object rebuild_mapping(py::handle original, const py::dict& items) {
  if (!py::isinstance(original, library().mutable_mapping)) {
    return py::type::handle_of(original)(items);
  }
  py::object copy;
  if (PyDict_Check(original.ptr()) || py::hasattr(original, "__copy__")) {
    copy = library().copy(original);
  } else {
    // A shallow copy would share its inner store with the input. This one shares the values only.
    py::dict memo;
    for (py::handle value : original.attr("values")())
      memo[steal(PyLong_FromVoidPtr(value.ptr()))] = value;
    copy = library().deepcopy(original, memo);
  }
  // Dicts with attribute access keep their items in __dict__ too, or are their own __dict__.
  const py::object attributes = py::getattr(original, "__dict__", py::none());
  if (attributes.is(original)) copy.attr("__dict__") = copy;
  for (auto [key, value] : items) {
    copy[key] = value;
    if (!attributes.is_none() && attributes.contains(key) && original.contains(key) &&
        attributes[key].is(original[key])) {
      copy.attr("__dict__")[key] = value;
    }
  }
  return copy;
}

// `items` maps each key, position or field name to its new value.
py::object rebuild_container(const Tree::Node& node, const py::dict& items) {
  const py::handle type = py::type::handle_of(node.value);
  if (node.kind == Kind::kMapping) return rebuild_mapping(node.value, items);
  if (node.kind == Kind::kTuple) {
    const py::tuple values(steal(PyDict_Values(items.ptr())));
    return py::hasattr(type, "_make") ? type.attr("_make")(values) : type(values);
  }
  py::object copy = library().copy(node.value);
  for (auto [key, value] : items) {
    // The generic setter also writes to frozen dataclasses.
    const auto set = node.kind == Kind::kList ? PyObject_SetItem : PyObject_GenericSetAttr;
    if (set(copy.ptr(), key.ptr(), value.ptr()) != 0) throw py::error_already_set();
  }
  return copy;
}

}  // namespace

template <class Call>
py::object Tree::attempt(int index, const char* what, const char* fix, Call call) const {
  try {
    return call();
  } catch (const py::error_already_set& error) {
    const py::object out_of_memory = py::module_::import("torch").attr("OutOfMemoryError");
    if (!error.matches(PyExc_Exception) || error.matches(out_of_memory)) throw;
    fail("cannot ", what, " the ", type_name(nodes_[index].value), " at ", name(index), " (",
         py::repr(error.value()), "). ", fix);
  }
}

Tree::Tree(py::handle root, py::handle skip) {
  for (Py_ssize_t i = 0; skip && i < PyTuple_GET_SIZE(skip.ptr()); ++i) {
    const py::handle pattern = PyTuple_GET_ITEM(skip.ptr(), i);
    if (!PyUnicode_Check(pattern.ptr())) {
      fail("skip= takes paths such as 'a/0/b' or glob patterns, not ", py::repr(pattern), ".");
    }
    skip_.push_back(utf8(pattern));
    for (const char c : skip_.back()) skip_has_wildcards_ |= c == '*' || c == '?' || c == '[';
  }
  visit(root, {}, -1, 0, 0);
}

// Finds the kind of a node that is neither a dict nor a tensor.
Kind Tree::open(int index) {
  Node& node = nodes_[index];
  PyObject* object = node.value.ptr();
  if (PyList_CheckExact(object)) return Kind::kList;
  if (PyTuple_CheckExact(object)) return Kind::kTuple;
  if (Py_TYPE(object) == leaf_type_ || is_scalar(object) || py::isinstance<py::array>(object)) {
    return Kind::kLeaf;
  }
  const py::object opened =
      attempt(index, "read", kUsePlainContainer, [&] { return hooks.open(node.value); });
  if (opened.is_none()) {
    const Kind kind = standard_kind(object);
    if (kind == Kind::kLeaf) leaf_type_ = Py_TYPE(object);
    return kind;
  }
  node.batch_dims = opened.attr("batch_dims").cast<int8_t>();
  node.stack_dim = opened.attr("stack_dim").cast<int8_t>();
  opened_[index] = opened;
  return Kind::kCustom;
}

void Tree::visit(py::handle value, py::handle key, int parent, int position, int depth) {
  const int index = size();
  Node& node = nodes_.emplace_back();  // valid until its children are added
  node.value = py::reinterpret_borrow<py::object>(value);
  node.key = py::reinterpret_borrow<py::object>(key);
  node.parent = parent;
  node.position = position;
  node.kind = PyDict_CheckExact(value.ptr()) ? Kind::kDict
              : is_tensor(value)             ? Kind::kLeaf
                                             : open(index);
  node.skipped = parent >= 0 && nodes_[parent].skipped;
  const size_t parent_path = path_.size();
  if (parent >= 0 && !skip_.empty() && !node.skipped && !is_member(node)) {
    append_step(path_, node);
    node.skipped = matches_skip();
  }
  if (node.kind != Kind::kLeaf) visit_children(index, depth);
  nodes_[index].end = size();
  path_.erase(parent_path);
}

void Tree::visit_children(int index, int depth) {
  if (depth == kMaxDepth) refuse_depth();
  const py::handle value = nodes_[index].value;
  int children = 0;
  const auto descend = [&](py::handle child, py::handle child_key) {
    visit(child, child_key, index, children++, depth + 1);
  };
  switch (nodes_[index].kind) {
    case Kind::kLeaf:
      break;
    case Kind::kDict:
      nodes_.reserve(std::max<size_t>(nodes_.capacity(), size() + PyDict_GET_SIZE(value.ptr())));
      for (auto [name, child] : py::reinterpret_borrow<py::dict>(value)) descend(child, name);
      break;
    case Kind::kMapping:
      for (py::handle name : value) descend(value[name], name);
      break;
    case Kind::kList:
    case Kind::kTuple:
      while (children < PySequence_Fast_GET_SIZE(value.ptr())) {
        descend(PySequence_Fast_GET_ITEM(value.ptr(), children), {});
      }
      break;
    case Kind::kDataclass:
      for (py::handle field : library().fields(value)) {
        const py::object name = field.attr("name");
        if (py::hasattr(value, name)) descend(value.attr(name), name);
      }
      break;
    case Kind::kCustom:
      const py::object keys = opened_.at(index).attr("keys");
      for (py::handle child : opened_.at(index).attr("values")) {
        descend(child, keys.is_none() ? py::object() : py::object(keys[py::int_(children)]));
      }
  }
}

void Tree::refuse_depth() const {
  int repeat = -1;
  for (int inner = size() - 1; inner > 0; inner = nodes_[inner].parent) {
    for (int outer = nodes_[inner].parent; outer >= 0; outer = nodes_[outer].parent) {
      if (nodes_[outer].value.is(nodes_[inner].value)) repeat = inner;
    }
  }
  if (repeat >= 0) fail("the tree contains itself at ", name(repeat), ". Remove that reference.");
  fail("the tree nests deeper than ", kMaxDepth, " levels at ", name(size() - 1), ". Flatten it.");
}

bool Tree::matches_skip() const {
  for (const std::string_view pattern : skip_) {
    if (pattern == path_) return true;
    if (skip_has_wildcards_ && pattern.data() &&
        fnmatch(pattern.data(), path_.c_str(), FNM_NOESCAPE) == 0) {
      return true;
    }
  }
  return false;
}

bool Tree::is_mapping() const {
  const Node& root = nodes_[0];
  return root.kind == Kind::kDict || root.kind == Kind::kMapping ||
         (root.kind == Kind::kCustom && py::isinstance(root.value, library().mapping));
}

bool Tree::has_tensordicts() const {
  return std::any_of(opened_.begin(), opened_.end(),
                     [&](const auto& opened) { return nodes_[opened.first].batch_dims >= 0; });
}

bool Tree::is_in_custom(int index) const {
  while (index > 0 && nodes_[index].kind != Kind::kCustom) index = nodes_[index].parent;
  return nodes_[index].kind == Kind::kCustom;
}

std::string Tree::path(int index, bool for_skip) const {
  if (index == 0) return {};
  std::string text = path(nodes_[index].parent, for_skip);
  if (!for_skip || !is_member(nodes_[index])) append_step(text, nodes_[index]);
  return text;
}

std::string Tree::name(int index) const {
  return index == 0 ? "the root" : "'" + path(index) + "'";
}

bool Tree::is_under(int index, py::handle keys) const {
  py::handle key;
  for (; index > 0; index = nodes_[index].parent) {
    if (!is_member(nodes_[index])) key = nodes_[index].key;
  }
  return key && PySequence_Contains(keys.ptr(), key.ptr()) == 1 && is_mapping();
}

std::vector<int> Tree::movables() const {
  std::vector<int> found;
  for (int i = 0; i < size(); ++i) {
    const py::handle value = nodes_[i].value;
    if (nodes_[i].kind != Kind::kLeaf || is_tensor(value) || is_scalar(value)) continue;
    if (py::isinstance(value, hooks.movable)) found.push_back(i);
  }
  return found;
}

void Tree::move_objects(at::Device device) {
  device_ = device;
  for (const int i : movables()) {
    nodes_[i].replacement =
        attempt(i, "move",
                "device= calls to(device) on a deep copy of every object that has a `to` method. "
                "Make both work, or leave out device= and move the batch in the loop.",
                [&] { return hooks.move(nodes_[i].value, device); });
  }
}

py::list Tree::rebuild_children(int index) const {
  py::list values;
  for (int i = index + 1; i < nodes_[index].end; i = nodes_[i].end) values.append(rebuild(i, {}));
  return values;
}

py::object Tree::write(py::object rebuilt, py::handle extra) const {
  return attempt(0, "write the properties into", kUsePlainContainer, [&] {
    if (nodes_[0].batch_dims < 0) {
      py::dict items(steal(PyDict_New()));
      items.attr("update")(rebuilt);
      items.attr("update")(extra);
      return rebuild_mapping(rebuilt, items);
    }
    hooks.write(rebuilt, extra);
    return rebuilt;
  });
}

py::object Tree::rebuild(int index, py::handle extra) const {
  const Node& node = nodes_[index];
  if (node.kind == Kind::kLeaf) return node.replacement ? node.replacement : node.value;

  if (PyList_CheckExact(node.value.ptr())) return rebuild_children(index);
  if (PyTuple_CheckExact(node.value.ptr())) {
    return steal(PyList_AsTuple(rebuild_children(index).ptr()));
  }
  if (node.kind == Kind::kCustom) {
    const py::list values = rebuild_children(index);
    const py::object rebuilt = attempt(index, "make a copy of", kUsePlainContainer, [&] {
      return opened_.at(index).attr("rebuild")(values, device_);
    });
    return extra ? write(rebuilt, extra) : rebuilt;
  }

  // Copying a dict and overwriting its values spares it from growing step by step.
  py::dict items(steal(node.kind == Kind::kDict ? PyDict_Copy(node.value.ptr()) : PyDict_New()));
  bool changed = static_cast<bool>(extra);
  for (int i = index + 1; i < node.end; i = nodes_[i].end) {
    const Node& child = nodes_[i];
    if (node.kind == Kind::kDict && child.kind == Kind::kLeaf && !child.replacement) continue;
    const py::object value = child.replacement ? child.replacement : rebuild(i, {});
    changed |= !value.is(child.value);
    const py::object key = child.key ? child.key : py::int_(child.position);
    if (PyDict_SetItem(items.ptr(), key.ptr(), value.ptr()) != 0) throw py::error_already_set();
  }
  if (extra && PyDict_Update(items.ptr(), extra.ptr()) != 0) throw py::error_already_set();
  if (node.kind == Kind::kDict) return py::object(std::move(items));
  if (!changed && index > 0) return node.value;
  return attempt(index, "make a copy of", kUsePlainContainer,
                 [&] { return rebuild_container(node, items); });
}

void bind_tree(py::module_& module) {
  using namespace py::literals;
  const auto set = [](py::object open, py::object write, py::object movable, py::object move) {
    hooks = {open.release(), write.release(), movable.release(), move.release()};
  };
  module.def("set_container_hooks", set, "open"_a, "write"_a, "movable"_a, "move"_a);
}

}  // namespace ddpsync
