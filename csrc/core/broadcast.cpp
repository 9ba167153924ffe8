// Sends a tree of small values as one message on a c10d::ProcessGroup.
#include <ATen/ops/empty.h>

#include "core/channel.h"
#include "core/contents.h"
#include "core/pack.h"

namespace ddpsync {
namespace {

bool is_simple_value(py::handle value) {
  PyObject* object = value.ptr();
  if (value.is_none() || PyLong_Check(object) || PyFloat_Check(object) || PyUnicode_Check(object) ||
      PyBytes_Check(object)) {
    return true;
  }
  return py::isinstance(value, library().number) || py::isinstance(value, library().numpy_scalar);
}

// This rank's tree, which is sent on the source and filled in on the others.
struct BroadcastTree {
  Tree tree;
  std::vector<int> values, tensors;
  std::string layout;
  int64_t tensor_bytes = 0;
  bool has_gpu_tensors = false;

  explicit BroadcastTree(py::handle root) : tree(root) {
    Contents contents(tree, [&](int i) { return describe(i); });
    layout = std::move(contents.layout);
    for (const int i : contents.leaves) (is_tensor(tree[i].value) ? tensors : values).push_back(i);
  }

  const at::Tensor& tensor(int index) { return THPVariable_Unpack(tree[index].value.ptr()); }

  // Python values of all types share one description, so None can stand in for any of them.
  std::string describe(int index) {
    const py::handle value = tree[index].value;
    if (!is_tensor(value)) {
      if (is_simple_value(value)) return "a Python value";
      fail("leaf ", tree.name(index), " is a ", type_name(value),
           ", but broadcast takes tensors, "
           "numbers, strings and None. Convert it, or use broadcast_object_list.");
    }
    const at::Tensor& leaf = dense_tensor(tree, index);
    tensor_bytes += leaf.nbytes();
    has_gpu_tensors |= leaf.is_cuda();
    return describe_array(c10::toString(leaf.scalar_type()) + std::string(" tensor"), leaf.sizes());
  }

  std::string largest_part(int64_t pickle_bytes) {
    const auto largest = std::max_element(tensors.begin(), tensors.end(), [&](int a, int b) {
      return tensor(a).nbytes() < tensor(b).nbytes();
    });
    return tensor_bytes > pickle_bytes ? tree.name(*largest) : "its Python values";
  }
};

Message encode(BroadcastTree& contents, const Channel& channel) {
  py::list values;
  for (const int i : contents.values) values.append(contents.tree[i].value);
  const py::bytes pickled = values.empty() ? py::bytes() : py::bytes(library().dumps(values));
  const int64_t pickle_bytes = py::len(pickled);
  const int64_t bytes =
      std::max<int64_t>(pickle_bytes + contents.tensor_bytes, contents.layout.size());
  if (bytes > kMostReceivedBytes) {
    fail("the message takes ", bytes, " bytes, over the limit of 16 MiB; its largest part is ",
         contents.largest_part(pickle_bytes),
         ". Send large tensors with torch.distributed.broadcast.");
  }
  std::vector<at::Tensor> tensors;
  for (const int i : contents.tensors) tensors.push_back(contents.tensor(i));
  return channel.compose({message::Kind::kValues, contents.layout, pickled, tensors});
}

py::object decode(BroadcastTree& contents, const Message& message, int source) {
  const message::View view = message.view();
  if (view.header.kind == message::Kind::kError)
    fail("the source rank ", source, " failed: ", view.text());
  if (view.text() != contents.layout || view.header.tensor_bytes != contents.tensor_bytes) {
    const auto [theirs, ours] = message::first_difference(view.text(), contents.layout);
    fail("the layout of the values differs from that on the source rank ", source,
         ": the source has ", theirs, " where this rank has ", ours,
         ". Give every rank the same keys, shapes and dtypes.");
  }
  if (!contents.values.empty()) {
    const py::list values = library().loads(py::bytes(view.pickle()));
    for (size_t i = 0; i < contents.values.size(); ++i)
      contents.tree[contents.values[i]].replacement = values[i];
  }
  int64_t offset = view.header.tensor_offset();
  for (const int i : contents.tensors) {
    const at::Tensor& like = contents.tensor(i);
    at::Tensor tensor = at::empty(like.sizes(), like.options());
    const int64_t size = tensor.nbytes();
    if (tensor.is_cpu()) {
      std::copy_n(view.bytes + offset, size, bytes_of(tensor));
    } else {
      const at::Tensor& nearest =
          tensor.device() == message.wire.device() ? message.wire : message.host;
      flat_bytes(tensor).copy_(nearest.narrow(0, offset, size), /*non_blocking=*/true);
    }
    contents.tree[i].replacement = wrap(std::move(tensor));
    offset += size;
  }
  return contents.tree.rebuild();
}

// Sends the source's values, or else its `problem`, which also receives any error in encoding them.
Message transmit(const Channel& channel, std::optional<BroadcastTree>& contents,
                 std::string& problem, int root) {
  if (channel.rank() != root) return channel.receive(root);
  Message ours;
  note_problem(problem, [&] { ours = encode(*contents, channel); });
  if (!problem.empty()) ours = channel.compose({message::Kind::kError, problem, {}, {}});
  return channel.send(ours);
}

// A rank with bad input, or with a `problem` of its own, takes part before it raises, so that the
// group stays in step.
//
// `find_gpu` is None unless the group has both a host backend and NCCL. Only the source knows which
// of the two its values need, so it tells the others on the host if they follow on the GPU.
py::object broadcast(py::handle tree, std::string problem, int root, int source,
                     py::handle find_gpu, py::handle group, at::Device device, uint64_t number) {
  std::optional<BroadcastTree> contents;
  note_problem(problem, [&] { contents.emplace(tree); });
  const bool has_gpu_tensors = contents && contents->has_gpu_tensors;
  const auto transmit_on = [&](at::Device on) {
    const Channel channel(group, on, number, /*follows_caller=*/has_gpu_tensors);
    if (on.is_cpu() && has_gpu_tensors && !find_gpu.is_none() && channel.rank() == root)
      return channel.send(channel.compose({message::Kind::kFollowsOnGpu, {}, {}, {}}));
    return transmit(channel, contents, problem, root);
  };
  Message message = transmit_on(device);
  if (message.view().header.kind == message::Kind::kFollowsOnGpu)
    message = transmit_on(find_gpu().cast<at::Device>());
  if (!problem.empty()) fail(problem);
  return decode(*contents, message, source);
}

}  // namespace

void bind_broadcast(py::module_& module) {
  using namespace py::literals;
  module.def("broadcast", &broadcast, "tree"_a, "problem"_a, "root"_a, "source"_a, "find_gpu"_a,
             "group"_a, "device"_a, "number"_a);
}

}  // namespace ddpsync
