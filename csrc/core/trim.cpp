// Turns the cuts of a batch into views, packed copies or deferred copies.
#include <ATen/ops/empty_strided.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "core/cuts.h"

namespace ddpsync {
namespace {

enum class Mode { kView, kPack, kDefer };

using torch::autograd::CreationMeta;

CreationMeta current_creation() {
  if (c10::InferenceMode::is_enabled()) return CreationMeta::INFERENCE_MODE;
  return c10::GradMode::is_enabled() ? CreationMeta::DEFAULT : CreationMeta::NO_GRAD_MODE;
}

// What Tensor::narrow returns, for a plain tensor, without three trips through the dispatcher.
[[gnu::flatten]] at::Tensor make_view(const at::Tensor& base, Cut cut, CreationMeta creation) {
  using namespace torch::autograd;
  c10::DimVector sizes(base.sizes());
  sizes[cut.dim] = cut.keep;
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(base.storage()), base.key_set(), base.dtype());
  c10::TensorImpl* impl = view.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(sizes, base.strides(), base.storage_offset());
  if (base.is_inference() || base.unsafeGetTensorImpl()->autograd_meta()) {
    return as_view(base, view, /*is_bw_differentiable=*/true, /*is_fw_differentiable=*/true,
                   nullptr, nullptr, creation);
  }
  impl->set_autograd_meta(std::make_unique<DifferentiableViewMeta>(
      impl, ViewInfo(base, nullptr, nullptr), std::nullopt, /*shared_view_info=*/true, creation));
  return view;
}

// Goes through the tensor's Python methods, which autograd and subclasses can see.
py::object trim_through_aten(py::object tensor, std::optional<Cut> cut, bool copies,
                             std::optional<at::Device> device) {
  if (cut) tensor = tensor.attr("narrow")(cut->dim, 0, cut->keep);
  if (!copies) return tensor;
  if (cut) tensor = tensor.attr("movedim")(cut->dim, 0);
  if (cut || !device) {
    const py::object contiguous = py::module_::import("torch").attr("contiguous_format");
    tensor = tensor.attr("clone")(py::arg("memory_format") = contiguous);
  }
  if (device) tensor = tensor.attr("to")(*device);
  return cut ? tensor.attr("movedim")(0, cut->dim) : tensor;
}

// A deferred view is enough: it is copied as it leaves the worker.
void cut_arrays(Tree& tree, const Cuts& cuts, Mode mode) {
  for (const Leaf& leaf : cuts.arrays) {
    if (!leaf.cut || leaf.is_static) continue;
    const auto [dim, keep] = *leaf.cut;
    if (mode != Mode::kPack && keep == leaf.sizes[dim]) continue;
    py::tuple index(dim + 1);
    for (int64_t i = 0; i <= dim; ++i) index[i] = py::slice(0, i == dim ? keep : leaf.sizes[i], 1);
    const py::object view = tree[leaf.node].value[index];
    tree[leaf.node].replacement = mode == Mode::kPack ? view.attr("copy")() : view;
  }
}

// Gives each tensor that changes its replacement.
void apply(Tree& tree, const Cuts& cuts, Mode mode, std::optional<at::Device> device) {
  const bool may_bypass = may_bypass_dispatcher();
  const CreationMeta creation = current_creation();
  // Where the kernel cannot take host tensors to `device`, they are packed first and moved after.
  const bool moves_after = device && !can_pack(at::kCPU, *device);
  std::vector<Source> sources;
  std::vector<Tree::Node*> targets;
  for (const Leaf& leaf : cuts.leaves) {
    Tree::Node& node = tree[leaf.node];
    const at::Tensor& tensor = *leaf.tensor;
    const bool moves = device && tensor.device() != *device;
    const bool is_cut = leaf.cut && !leaf.is_static;
    const bool copies =
        moves || leaf.deferred || (mode != Mode::kView && (is_cut || leaf.is_static));
    if (!copies && (!is_cut || leaf.cut->keep == tensor.sizes()[leaf.cut->dim])) continue;

    const bool is_raw = leaf.deferred || (may_bypass && THPVariable_CheckExact(node.value.ptr()) &&
                                          is_plain(tensor));
    if (is_raw && !copies) {
      node.replacement = wrap(make_view(tensor, *leaf.cut, creation));
    } else if (is_raw &&
               (tensor.is_cpu() || can_pack(tensor.device(), device.value_or(tensor.device())))) {
      Source source = leaf.deferred ? leaf.deferred->source : Source{tensor, {}, {}};
      source.cut = leaf.cut;
      // A custom container may look at its tensors, so it gets real ones.
      if (mode == Mode::kDefer && tensor.is_cpu() && !tree.is_in_custom(leaf.node)) {
        node.replacement = py::cast(Deferred{std::move(source)});
      } else {
        sources.push_back(std::move(source));
        targets.push_back(&node);
      }
    } else {
      node.replacement =
          trim_through_aten(node.value, leaf.cut, copies, moves ? device : std::nullopt);
    }
  }
  if (sources.empty()) return;

  std::vector<at::Tensor> packed;
  {
    const py::gil_scoped_release unlocked;
    packed = pack(sources, moves_after ? std::nullopt : device);
    for (size_t i = 0; moves_after && i < packed.size(); ++i) {
      packed[i] = packed[i].to(*device, packed[i].scalar_type());
    }
  }
  for (size_t i = 0; i < packed.size(); ++i) targets[i]->replacement = wrap(std::move(packed[i]));
}

// A drawn number as a tensor [B, cycles], which the model can slice like every other leaf.
// B stands for all of `batch_sizes`. Anything else stays as it is.
py::object property_leaf(py::handle value, at::IntArrayRef batch_sizes, const Rules& rules,
                         at::Device device) {
  at::Scalar number;
  Layout layout{{}, {}, at::kLong};
  if (PyBool_Check(value.ptr())) {
    number = value.ptr() == Py_True;
    layout.dtype = at::kBool;
  } else if (PyFloat_Check(value.ptr())) {
    number = PyFloat_AS_DOUBLE(value.ptr());
    layout.dtype = c10::get_default_dtype_as_scalartype();
  } else {
    int overflow = 1;
    if (PyLong_Check(value.ptr()))
      number = static_cast<int64_t>(PyLong_AsLongLongAndOverflow(value.ptr(), &overflow));
    if (overflow) return py::reinterpret_borrow<py::object>(value);
  }

  // Dimensions of size 1 put the cycles where `dim` looks for them.
  const int64_t batch_dims = batch_sizes.size();
  const int64_t dim = rules.dim < 0 ? batch_dims : rules.dim;
  layout.sizes.assign(batch_sizes.begin(), batch_sizes.end());
  layout.sizes.resize(std::max(batch_dims, dim + (rules.dim < 0 ? -rules.dim : 1)), 1);
  layout.sizes[dim] = rules.keep;
  layout.make_dense(dim);

  if (device.is_cpu() && layout.dtype == at::kLong && may_bypass_dispatcher()) {
    at::Tensor tensor = allocate(layout, device);
    std::fill_n(tensor.mutable_data_ptr<int64_t>(), tensor.numel(), number.toLong());
    return wrap(std::move(tensor));
  }
  const auto options = at::TensorOptions(layout.dtype).device(device);
  return wrap(std::move(at::empty_strided(layout.sizes, layout.strides, options).fill_(number)));
}

py::object trim(py::handle batch, int64_t keep, int64_t dim, const py::tuple& skip,
                std::optional<at::Device> device, int mode, const py::tuple& properties,
                const py::tuple& expected_cycles, bool refuses_others, int64_t batch_size,
                const std::optional<py::dict>& values) {
  Rules rules{dim, keep, {}, refuses_others, batch_size, properties};
  for (const py::handle cycles : expected_cycles) rules.expected.push_back(cycles.cast<int64_t>());
  Tree tree(batch, skip);
  const Cuts cuts(tree, rules);
  apply(tree, cuts, static_cast<Mode>(mode), device);
  cut_arrays(tree, cuts, static_cast<Mode>(mode));
  if (device) tree.move_objects(*device);
  if (!values || !tree.is_mapping()) return tree.rebuild();
  if (keep == 0) return tree.rebuild(*values);
  const auto leaves_for = [&](at::IntArrayRef batch_sizes) {
    py::dict leaves;
    for (auto [name, value] : *values) {
      leaves[name] = property_leaf(value, batch_sizes, rules, device.value_or(*cuts.device));
    }
    return leaves;
  };
  if (tree[0].batch_dims <= 0) {
    return tree.rebuild(leaves_for(at::IntArrayRef(&cuts.batch_size, cuts.batch_size >= 0)));
  }
  // The entries of a TensorDict start with its batch_size, which the cut may have changed.
  const py::object rebuilt = tree.rebuild();
  return tree.write(rebuilt, leaves_for(rebuilt.attr("batch_size").cast<std::vector<int64_t>>()));
}

int64_t count_cycles(py::handle batch, const py::tuple& skip) {
  Tree tree(batch, skip);
  return Cuts(tree, {/*dim=*/-1, /*keep=*/1, {}, false, -1, {}}).cycles;
}

py::list named_leaves(py::handle root) {
  Tree tree(root);
  py::list found;
  for (int i = 0; i < tree.size(); ++i) {
    if (tree[i].kind == Tree::Kind::kLeaf)
      found.append(py::make_tuple(tree.path(i), tree[i].value));
  }
  return found;
}

}  // namespace

void bind_trim(py::module_& module) {
  using namespace py::literals;
  py::class_<Deferred> deferred(module, "Deferred");
  deferred.def_readonly("reached", &Deferred::reached);
  Deferred::type = reinterpret_cast<PyTypeObject*>(deferred.ptr());
  module.attr("VIEW") = static_cast<int>(Mode::kView);
  module.attr("PACK") = static_cast<int>(Mode::kPack);
  module.attr("DEFER") = static_cast<int>(Mode::kDefer);
  module.def("trim", &trim, "batch"_a, "keep"_a = 0, "dim"_a = -1, "skip"_a = py::tuple(),
             "device"_a = py::none(), "mode"_a = static_cast<int>(Mode::kView),
             "properties"_a = py::tuple(), "expected_cycles"_a = py::tuple(),
             "refuses_others"_a = false, "batch_size"_a = -1, "values"_a = py::none());
  module.def("count_cycles", &count_cycles, "batch"_a, "skip"_a);
  module.def("named_leaves", &named_leaves, "tree"_a);
}

}  // namespace ddpsync
