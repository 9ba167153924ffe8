// Combines the ranks' trees of small values: one all-gather, then each rank reduces all the rows.
//
// A rank receives every rank's message, so messages are kept short. They hold a digest in place of
// the layout, and no error's text. Only if something is wrong do one or two ranks send their text.
#include <ATen/Dispatch_v2.h>
#include <ATen/EmptyTensor.h>

#include <array>

#include "core/channel.h"
#include "core/contents.h"
#include "core/reduction.h"

namespace ddpsync {
namespace reduction {
namespace {

constexpr int64_t kHeadBytes = 512;  // about 50 Python numbers, and half a MiB from 1,024 ranks
constexpr std::array<const char*, 6> kOpNames{"any", "all", "sum", "mean", "min", "max"};

Op op_named(py::handle name) {
  for (size_t i = 0; PyUnicode_Check(name.ptr()) && i < kOpNames.size(); ++i) {
    if (PyUnicode_CompareWithASCIIString(name.ptr(), kOpNames[i]) == 0) return static_cast<Op>(i);
  }
  fail(py::repr(name), " is not an op. Pass 'any', 'all', 'sum', 'mean', 'min' or 'max', or a ",
       "mapping from the tree's top-level keys to those.");
}

// The op of each node.
std::vector<Op> assign_ops(Tree& tree, py::handle op) {
  if (PyUnicode_Check(op.ptr()) || !py::isinstance(op, library().mapping))
    return std::vector<Op>(tree.size(), op_named(op));
  if (!tree.is_mapping() && (tree.size() == 1 || !tree[1].key)) {
    fail("op is a mapping, but the values are a ", type_name(tree[0].value),
         ", which has no keys. Pass one op, or put the values in a dict.");
  }
  std::vector<Op> ops(tree.size());
  py::dict unused(py::reinterpret_borrow<py::object>(op).attr("items")());
  for (int i = 1; i < tree.size(); i = tree[i].end) {
    const py::object name = unused.attr("pop")(tree[i].key, py::none());
    if (name.is_none()) fail("op has no entry for the key ", py::repr(tree[i].key), ". Add one.");
    std::fill(ops.begin() + i, ops.begin() + tree[i].end, op_named(name));
  }
  if (!unused.empty()) {
    fail("op has the key ", py::repr(unused.begin()->first),
         ", but the values do not. Give both the same keys.");
  }
  return ops;
}

template <class T>
at::Tensor scalar_tensor_of(T value) {
  at::Tensor tensor = at::detail::empty_cpu({}, c10::CppTypeToScalarType<T>::value);
  std::memcpy(bytes_of(tensor), &value, sizeof value);
  return tensor;
}

// One leaf on its way through the collective.
struct Operand {
  enum class Form { kPython, kNumpyScalar, kArray, kTensor };

  Op op;
  Form form;
  bool is_number;  // it travels as a Number
  at::Tensor sent;
  at::ScalarType dtype;  // the leaf's own, which a flag gets back
  at::Device device = at::kCPU;

  bool is_flag() const { return op == Op::kAny || op == Op::kAll; }

  // Flags show only their shape, so True on one rank goes with a tensor on another.
  std::string describe() const {
    const std::string name = std::string(kOpNames[static_cast<int>(op)]) + " of ";
    if (is_number) return name + "a Python number";
    return name + describe_array(is_flag() ? "flags" : c10::toString(dtype), sent.sizes());
  }

  py::object reduce(const Rows& rows) const {
    if (!is_number) return in_own_form(reduce_tensors(rows));
    py::object result;
    combine_numbers(op, rows, [&](auto value) {
      result = form == Form::kPython ? py::cast(value) : in_own_form(scalar_tensor_of(value));
    });
    return result;
  }

  at::Tensor reduce_tensors(const Rows& rows) const {
    // A complex number is summed as its two parts.
    const at::ScalarType type = sent.scalar_type(), part = c10::toRealValueType(type);
    const bool is_count = op == Op::kSum && type == at::kBool;
    const bool is_fraction = op == Op::kMean && at::isIntegralType(type, /*includeBool=*/true);
    const at::ScalarType result_type = is_count ? at::kLong : is_fraction ? at::kDouble : type;
    const at::Tensor result = at::detail::empty_cpu(sent.sizes(), result_type);
    std::byte* next = bytes_of(result);
    const auto append = [&](auto value) {
      std::memcpy(next, &value, sizeof value);
      next += sizeof value;
    };
    const auto reduce_elements = [&](auto element) {
      using T = decltype(element);
      for (size_t at = 0, end = sent.nbytes(); at < end; at += sizeof(T))
        combine(op, rows.ranks, [&](int rank) { return rows.read<T>(rank, at); }, append);
    };
    AT_DISPATCH_V2(part, "all_reduce", AT_WRAP([&] { reduce_elements(scalar_t{}); }),
                   AT_EXPAND(AT_ALL_TYPES), AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES),
                   AT_EXPAND(AT_FLOAT8_TYPES), at::kBool, at::kHalf, at::kBFloat16);
    return is_flag() && dtype != at::kBool ? result.to(dtype) : result;
  }

  py::object in_own_form(at::Tensor result) const {
    if (!device.is_cpu()) result = result.to(device, result.scalar_type(), /*non_blocking=*/true);
    const py::object tensor = wrap(std::move(result));
    if (form == Form::kTensor) return tensor;
    if (form == Form::kPython) return tensor.attr("item")();
    const py::object array = tensor.attr("numpy")();
    return form == Form::kArray ? array : array[py::tuple()];
  }
};

// This rank's tree, ready to be sent.
class Operands {
 public:
  Operands(py::handle root, py::handle op, int ranks)
      : tree_(root), ranks_(ranks), operands_(tree_.size()) {
    const std::vector<Op> ops = assign_ops(tree_, op);
    contents_.emplace(tree_, [&](int i) {
      operands_[i].op = ops[i];
      read_leaf(i);
      return operands_[i].describe();
    });
  }

  const std::string& layout() const { return contents_->layout; }
  bool has_gpu_tensors() const { return has_gpu_tensors_; }

  Message encode(const Channel& channel) const {
    std::vector<at::Tensor> tensors;
    for (const int i : contents_->leaves) tensors.push_back(operands_[i].sent);
    const std::string digest = message::digest(layout());
    return channel.compose({message::Kind::kValues, digest, {}, tensors}, kHeadBytes);
  }

  // The messages must all have this rank's layout.
  py::object reduce(const Messages& messages) {
    Rows rows{messages[0].bytes + messages[0].header.tensor_offset(), messages.stride(), ranks_};
    for (const int i : contents_->leaves) {
      const Operand& operand = operands_[i];
      try {
        tree_[i].replacement = operand.reduce(rows);
      } catch (const Overflow&) {
        fail("the sum of leaf ", tree_.name(i), " overflows ",
             operand.is_number ? "64-bit integers" : c10::toString(operand.dtype),
             ". Convert it to a wider type or to floats.");
      }
      rows.first += operand.sent.nbytes();
    }
    return tree_.rebuild();
  }

 private:
  void read_leaf(int index) {
    Operand& operand = operands_[index];
    const py::handle value = tree_[index].value;
    if (is_tensor(value)) {
      operand.form = Operand::Form::kTensor;
      const at::Tensor& tensor = dense_tensor(tree_, index);
      count_bytes(index, tensor.numel(), tensor.element_size());
      return read_tensor(index, tensor);
    }
    if (py::isinstance(value, library().numpy_scalar)) {
      operand.form = Operand::Form::kNumpyScalar;
      return read_numpy(index);
    }
    if (PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr())) {
      operand.form = Operand::Form::kPython;
      return read_number(index, value);
    }
    // A subclass, such as a masked array, may mean more than its numbers.
    if (std::string_view(Py_TYPE(value.ptr())->tp_name) != "numpy.ndarray") refuse(index);
    operand.form = Operand::Form::kArray;
    read_numpy(index);
  }

  void read_number(int index, py::handle value) {
    Operand& operand = operands_[index];
    const bool is_bool = PyBool_Check(value.ptr()), is_float = PyFloat_Check(value.ptr());
    count_bytes(index, 1, sizeof(Number));
    if (operand.is_flag()) {
      operand.dtype = is_bool ? at::kBool : is_float ? at::kDouble : at::kLong;
      operand.sent = scalar_tensor_of(PyObject_IsTrue(value.ptr()) == 1);
      return;
    }
    Number number{};
    if (is_float) {
      number.type = Number::Type::kFloat;
      number.real = PyFloat_AS_DOUBLE(value.ptr());
    } else {
      int overflows = 0;
      number.type = is_bool ? Number::Type::kBool : Number::Type::kInt;
      number.integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflows);
      if (overflows)
        fail("leaf ", tree_.name(index), " overflows 64-bit integers. Convert it to a float.");
    }
    operand.is_number = true;
    operand.sent = at::detail::empty_cpu({sizeof number}, at::kByte);
    std::memcpy(bytes_of(operand.sent), &number, sizeof number);
  }

  void read_numpy(int index) {
    const py::handle value = tree_[index].value;
    const py::object dtype = value.attr("dtype");
    const char kind = dtype.attr("kind").cast<char>();
    const int64_t size = dtype.attr("itemsize").cast<int64_t>();
    if (!std::strchr("biufc", kind) || size > (kind == 'c' ? 16 : 8)) refuse(index);
    // These hold the same values as Python's types, so np.mean(losses) goes with another rank's 0.
    const bool is_like_python = kind == 'b' || ((kind == 'i' || kind == 'f') && size == 8);
    if (operands_[index].form == Operand::Form::kNumpyScalar && is_like_python)
      return read_number(index, value.attr("item")());
    count_bytes(index, value.attr("size").cast<int64_t>(), size);
    // torch takes no array that is read-only, reversed or of the other byte order.
    const py::object copy = py::module_::import("numpy").attr("array")(value, dtype.attr("name"));
    const py::object tensor = py::module_::import("torch").attr("from_numpy")(copy);
    read_tensor(index, THPVariable_Unpack(tensor.ptr()));
  }

  void read_tensor(int index, const at::Tensor& tensor) {
    Operand& operand = operands_[index];
    if (!tensor.is_floating_point() && !tensor.is_complex() &&
        !at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true)) {
      refuse(index);
    }
    if (tensor.is_complex() && (operand.op == Op::kMin || operand.op == Op::kMax))
      fail("leaf ", tree_.name(index), " is complex, so it has no min or max. Pass its abs().");
    operand.dtype = tensor.scalar_type();
    operand.device = tensor.device();
    operand.sent = operand.is_flag() ? tensor.to(at::kBool) : tensor;
    has_gpu_tensors_ |= tensor.is_cuda();
  }

  // Comes before any copy of the leaf, so that a huge one is refused at once.
  void count_bytes(int index, int64_t elements, int64_t element_bytes) {
    bytes_ += std::min(elements, kMostReceivedBytes + 1) * element_bytes;
    if (bytes_ <= kMostReceivedBytes / ranks_) return;
    fail("leaf ", tree_.name(index), " takes the values over the limit of 16 MiB for all ranks ",
         "together, which is ", kMostReceivedBytes / ranks_, " bytes for each of ", ranks_,
         ". Reduce large tensors with torch.distributed.all_reduce.");
  }

  [[noreturn]] void refuse(int index) {
    const py::handle value = tree_[index].value;
    const py::object dtype = py::getattr(value, "dtype", py::none());
    fail("leaf ", tree_.name(index), " is a ", type_name(value),
         dtype.is_none() ? "" : " of " + std::string(py::str(dtype)),
         ", but all_reduce takes bools, ints, floats, and tensors and arrays of numbers. Convert ",
         "it, or leave it out.");
  }

  Tree tree_;
  const int ranks_;
  std::vector<Operand> operands_;  // by node
  std::optional<Contents> contents_;
  int64_t bytes_ = 0;
  bool has_gpu_tensors_ = false;
};

// All ranks see the same messages, so they all raise here or none does.
void require_agreement(const Messages& messages, const Channel& channel,
                       const std::optional<Operands>& operands, const std::string& problem,
                       const py::list& members) {
  for (int rank = 0; rank < messages.size(); ++rank) {
    if (messages[rank].header.kind != message::Kind::kError) continue;
    const std::string theirs = channel.share(problem, rank);
    if (!problem.empty()) fail(problem);
    fail("rank ", members[rank].cast<int>(), " failed: ", theirs);
  }
  for (int rank = 1; rank < messages.size(); ++rank) {
    if (messages[rank].text() == messages[0].text() &&
        messages[rank].header.bytes() == messages[0].header.bytes()) {
      continue;
    }
    const std::string first = channel.share(operands->layout(), 0);
    const std::string other = channel.share(operands->layout(), rank);
    const auto [first_line, other_line] = message::first_difference(first, other);
    fail("the layout of the values differs between ranks: rank ", members[0].cast<int>(), " has ",
         first_line, " where rank ", members[rank].cast<int>(), " has ", other_line,
         ". Give every rank the same keys, ops, shapes and dtypes.");
  }
}

// A rank with bad input takes part before it raises, so that the group stays in step.
py::object all_reduce(py::handle tree, py::handle op, const py::list& members, py::handle group,
                      at::Device device, uint64_t number) {
  std::optional<Operands> operands;
  std::string problem;
  note_problem(problem, [&] { operands.emplace(tree, op, members.size()); });
  const Messages messages = [&] {
    const bool follows_caller = operands && operands->has_gpu_tensors();
    const Channel channel(group, device, number, follows_caller);
    Message ours;
    note_problem(problem, [&] { ours = operands->encode(channel); });
    if (!problem.empty()) ours = channel.compose({message::Kind::kError, {}, {}, {}}, kHeadBytes);
    const Messages all = channel.all_gather(ours, kHeadBytes);
    require_agreement(all, channel, operands, problem, members);
    return all;
  }();
  return operands->reduce(messages);  // on the caller's stream
}

}  // namespace
}  // namespace reduction

void bind_all_reduce(py::module_& module) {
  using namespace py::literals;
  module.def("all_reduce", &reduction::all_reduce, "tree"_a, "op"_a, "members"_a, "group"_a,
             "device"_a, "number"_a);
}

}  // namespace ddpsync
