// Replaces the CUDA kernels of torch's operators: each queues its CPU twin on the current stream.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <set>

#include "device.h"

namespace emulator {
namespace {

using Key = c10::DispatchKey;
using torch::jit::Stack;

// These launch no kernel, or only queue copies. Views are left alone too.
const std::set<std::string> kNative = {"aten::empty",
                                       "aten::empty_strided",
                                       "aten::resize_",
                                       "aten::set_",
                                       "aten::is_set_to",
                                       "aten::record_stream",
                                       "aten::_local_scalar_dense",
                                       "aten::_efficientzerotensor"};

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// An operator's arguments as host tensors over the same bytes. Like a kernel's, they own nothing.
struct Call {
  struct Span {
    const void* address;
    size_t bytes;
    Access access;
  };
  Stack stack;
  std::vector<Span> spans;
  std::optional<at::Device> device;
  std::vector<std::pair<at::Tensor, at::Tensor>> empty_outputs;  // with twins, which may grow
  std::exception_ptr error;

  c10::IValue twin_of(const c10::IValue& value, Access access, bool may_be_on_host = false) {
    if (value.isTensorList() || value.isOptionalTensorList()) {
      c10::impl::GenericList twins(value.toList().elementType());
      for (const c10::IValue& each : value.toListRef())
        twins.push_back(twin_of(each, access, /*may_be_on_host=*/!value.isTensorList()));
      return twins;
    }
    if (value.isDevice()) {
      device = value.toDevice();
      return at::Device(at::kCPU);
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const at::Tensor& tensor = value.toTensor();
    if (tensor.is_cpu() && (tensor.dim() == 0 || may_be_on_host)) {
      const at::Tensor copy = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
      return copy;
    }
    TORCH_CHECK(tensor.is_cuda() && tensor.device() == device.value_or(tensor.device()),
                "Expected all tensors to be on the same device, but one is on ", tensor.device());
    device = tensor.device();
    const auto options = at::TensorOptions(tensor.dtype());
    if (tensor.numel() == 0) {
      const at::Tensor twin = at::empty_strided(tensor.sizes(), tensor.strides(), options);
      if (access == kWrite) empty_outputs.emplace_back(tensor, twin);
      return twin;
    }
    const void* address = tensor.const_data_ptr();
    TORCH_CHECK(peek(address), "a CUDA tensor points at no memory of a GPU");
    const at::Tensor twin = at::from_blob(peek(address), tensor.sizes(), tensor.strides(), options);
    twin._set_conj(tensor.is_conj());
    twin._set_neg(tensor.is_neg());
    spans.push_back({address, twin.storage().nbytes(), access});
    return twin;
  }

  // A GPU's draws must leave the host's generator alone.
  at::Generator twin_of_generator(const c10::IValue& value) const {
    at::Generator own = value.isNone()
                            ? at::globalContext().defaultGenerator(device.value_or(at::kCUDA))
                            : value.toGenerator();
    TORCH_CHECK(own.device().is_cuda(), "Expected a 'cuda' device type for generator");
    own.set_offset(own.get_offset() + 4);
    return at::detail::createCPUGenerator(own.current_seed() * 1000003 + own.get_offset());
  }
};

c10::IValue uploaded(const c10::IValue& value, at::Device device) {
  if (value.isTensor() && value.toTensor().defined()) return value.toTensor().to(device);
  if (!value.isTensorList()) return value;
  c10::List<at::Tensor> tensors;
  for (const at::Tensor& each : value.toTensorVector()) tensors.push_back(each.to(device));
  return tensors;
}

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const auto &parameters = op.schema().arguments(), &returns = op.schema().returns();
  const Stack arguments(stack->end() - parameters.size(), stack->end());
  torch::jit::drop(*stack, parameters.size());
  const auto call = std::make_shared<Call>();
  for (size_t i = 0; i < parameters.size(); ++i)
    call->stack.push_back(call->twin_of(arguments[i], is_written(parameters[i]) ? kWrite : kRead));
  if (const auto i = op.schema().argumentIndexWithName("generator"))
    call->stack[*i] = call->twin_of_generator(arguments[*i]);

  // The host waits only if it takes the operator's run to know the shapes of its results.
  const auto empty_outputs = std::exchange(call->empty_outputs, {});
  const bool waits = !empty_outputs.empty() || !std::ranges::all_of(returns, is_written);
  const c10::DeviceGuard guard(call->device.value());
  const auto stream = c10::cuda::getCurrentCUDAStream();
  C10_CUDA_CHECK(launch(stream, op.schema().name(), [op, call, waits] {
    for (const auto& span : call->spans) touch(span.address, span.bytes, span.access);
    try {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      op.callBoxed(call->stack);
    } catch (const std::exception& error) {
      if (!waits) die(op.schema().name() + " failed: " + error.what());
      call->error = std::current_exception();
    }
  }));
  C10_CUDA_KERNEL_LAUNCH_CHECK();  // it also reports an earlier call's error
  if (waits) stream.synchronize();
  if (call->error) std::rethrow_exception(call->error);
  for (const auto& [output, twin] : empty_outputs) output.resize_(twin.sizes()).copy_(twin);
  for (size_t r = 0; r < returns.size(); ++r) {
    const auto same = std::ranges::find_if(parameters, [&](const c10::Argument& parameter) {
      return is_written(returns[r]) && is_written(parameter) &&
             *parameter.alias_info() == *returns[r].alias_info();
    });
    stack->push_back(same != parameters.end() ? arguments[same - parameters.begin()]
                                              : uploaded(call->stack[r], *call->device));
  }
}

// torch's own copy_ takes all that is a memcpy, or that it splits into one and a copy on the GPU.
void copy(const c10::OperatorHandle& op, Stack* stack) {
  const at::Tensor &to = stack->end()[-3].toTensor(), &from = stack->end()[-2].toTensor();
  const bool is_memcpy = to.dtype() == from.dtype() && to.is_conj() == from.is_conj() &&
                         to.is_neg() == from.is_neg() && to.sizes() == from.sizes() &&
                         to.strides() == from.strides() && to.is_non_overlapping_and_dense();
  if (to.device() == from.device() && !is_memcpy && to.numel() > 0) return run_on_host(op, stack);
  op.callBoxedForDispatchKey(Key::CompositeExplicitAutograd, *stack);
}

// Many operators can allocate their results and then call others, which need not wait.
template <Key kKey>
void decompose(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(kKey, *stack);
}

template <auto kFunction>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kFunction>();
}

[[maybe_unused]] const bool is_installed = [] {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard overriding_is_meant(&silence);
  auto* library = new torch::Library(torch::Library::IMPL, "aten", Key::CUDA, __FILE__, __LINE__);
  library->impl("copy_", boxed<copy>());
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || !op->hasKernelForDispatchKey(Key::CUDA) ||
        kNative.contains(name.name) || name.name == "aten::copy_" ||
        std::ranges::any_of(op->schema().returns(), [](const c10::Argument& result) {
          return result.alias_info() && !is_written(result);
        })) {
      continue;
    }
    constexpr Key kStructured = Key::CompositeExplicitAutogradNonFunctional;
    constexpr Key kComposite = Key::CompositeExplicitAutograd;
    library->impl(toString(name).c_str(),
                  op->hasKernelForDispatchKey(kStructured)  ? boxed<decompose<kStructured>>()
                  : op->hasKernelForDispatchKey(kComposite) ? boxed<decompose<kComposite>>()
                                                            : boxed<run_on_host>());
  }
  at::globalContext().setUserEnabledCuDNN(false);
  return true;
}();

}  // namespace
}  // namespace emulator
