// The GPUs and their contexts, with the few driver and NVML calls that torch makes.
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <cstring>
#include <sstream>
#include <utility>
#include <vector>

#include "state.h"

namespace emulator {
namespace {

std::atomic<pid_t> owner;  // the process that made the first call
std::atomic<bool> has_context[kMostDevices];
thread_local int current = 0;
thread_local bool is_bound = false;  // whether this thread has a context
thread_local cudaError_t last_error = cudaSuccess;

int installed() {
  return std::min(setting("EMULATE_GPUS", 2), kMostDevices);
}

const std::vector<int>& visible() {
  static const auto* const devices = [] {
    auto* found = new std::vector<int>;
    const char* listed = getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream text(listed ? listed : "0,1,2,3,4,5,6,7");
    for (int id; text >> id && id >= 0 && id < installed(); text.ignore()) found->push_back(id);
    return found;
  }();
  return *devices;
}

bool exists(int device) {
  return device >= 0 && device < static_cast<int>(visible().size());
}

}  // namespace

Lock locked() {
  static auto& mutex = *new std::mutex;  // never destroyed: torch makes calls until the very end
  return Lock(mutex);
}

cudaError_t fail(cudaError_t error) {
  return last_error = error;
}

cudaError_t enter(bool needs_context) {
  if (pid_t first = 0; !owner.compare_exchange_strong(first, getpid()) && first != getpid()) {
    return fail(cudaErrorInitializationError);
  }
  if (visible().empty()) return fail(cudaErrorNoDevice);
  if (needs_context) {
    is_bound = true;
    if (!has_context[current].exchange(true)) trace("context on GPU " + std::to_string(current));
  }
  return cudaSuccess;
}

bool is_started() {
  return owner == getpid();
}

int current_device() {
  return current;
}

bool has_context_on_this_thread() {
  return is_bound;
}

int physical_device() {
  return visible().at(current);
}

}  // namespace emulator

using namespace emulator;

extern "C" {

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}
cudaError_t cudaPeekAtLastError() {
  return last_error;
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

// torch asks this before it uses a GPU, so it is the time to replace its kernels.
cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  ENTER(false);
  if (dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) &&
      !dlopen("libemulated_ops.so", RTLD_NOW))
    die(dlerror());
  *count = visible().size();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  ENTER(false);
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  ENTER(false);
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  current = device;
  return enter(true);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  ENTER(false);
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  cudaDeviceProp& it = *properties = {};
  strcpy(it.name, "Emulated GPU");
  it.uuid.bytes[0] = it.pciBusID = 1 + visible()[device];
  it.major = 9, it.warpSize = 32, it.multiProcessorCount = 1, it.totalGlobalMem = kDeviceBytes;
  it.maxThreadsPerBlock = it.maxThreadsPerMultiProcessor = 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  snprintf(text, length, "0000:%02x:00.0", 1 + visible().at(device));
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

// The driver and NVML. This library also goes by their names.

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  CUresult (*refuse)() = [] { return CUDA_ERROR_NOT_SUPPORTED; };
  if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = reinterpret_cast<void*>(refuse);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "a driver call that is not emulated";
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  if (owner != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  *flags = 0;
  *is_active = has_context[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = is_bound ? reinterpret_cast<CUcontext>(&has_context[current]) : nullptr;
  return CUDA_SUCCESS;
}

int nvmlInit() {
  return 0;
}
int nvmlDeviceGetCount_v2(int* count) {
  *count = installed();
  return 0;
}

}  // extern "C"
