// The memory of the GPUs, pinned memory, and copies between them.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <vector>

#include "state.h"

namespace emulator {
namespace {

constexpr int kHost = -1;
constexpr size_t kGuard = 1 << 16;

struct Region {
  uintptr_t begin, end;
  int device;
  std::byte* bytes;
  bool is_registered = false;
};

struct State {
  std::map<uintptr_t, Region> regions;
  size_t allocated[kMostDevices] = {};
};

// Never destroyed, as torch makes calls until the process ends.
State& state() {
  static State* const instance = new State;
  return *instance;
}

Region* overlapping(const void* address, size_t bytes = 1) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  auto after = state().regions.lower_bound(begin + bytes);
  if (after == state().regions.begin() || (--after)->second.end <= begin) return nullptr;
  return &after->second;
}

bool holds(const Region* region, const void* address, size_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  return region && region->begin <= begin && begin + bytes <= region->end;
}

std::byte* inside(const Region* region, const void* address) {
  return region->bytes + (reinterpret_cast<uintptr_t>(address) - region->begin);
}

size_t padded(size_t bytes) {
  return (bytes / kGuard + 2) * kGuard;
}

// A GPU's addresses cannot be read by the host. Its bytes lie in the second half of the mapping.
cudaError_t allocate(void** address, size_t bytes, int device) {
  Lock lock = locked();
  if (device != kHost && state().allocated[device] + bytes > kDeviceBytes)
    return fail(cudaErrorMemoryAllocation);
  void* start = mmap(nullptr, 2 * padded(bytes), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::byte* data = static_cast<std::byte*>(start) + padded(bytes);
  if (start == MAP_FAILED || mprotect(data, bytes, PROT_READ | PROT_WRITE))
    return fail(cudaErrorMemoryAllocation);
  if (device != kHost) {
    state().allocated[device] += bytes;
    madvise(data, bytes, MADV_DONTFORK);
  }
  memset(data, 0xCD, std::min<size_t>(bytes, 32 << 20));
  *address = device == kHost ? data : start;
  const auto begin = reinterpret_cast<uintptr_t>(*address);
  state().regions[begin] = {begin, begin + bytes, device, data};
  return cudaSuccess;
}

cudaError_t release(void* address, bool is_host) {
  if (!address) return cudaSuccess;
  Lock lock = locked();
  drain_all(lock);
  const auto found = state().regions.find(reinterpret_cast<uintptr_t>(address));
  if (found == state().regions.end()) return fail(cudaErrorInvalidValue);
  const Region region = found->second;
  if (region.is_registered || (region.device == kHost) != is_host)
    return fail(cudaErrorInvalidValue);
  const size_t bytes = region.end - region.begin;
  if (!is_host) state().allocated[region.device] -= bytes;
  syscall(SYS_munmap, region.bytes - padded(bytes), 2 * padded(bytes));
  state().regions.erase(found);
  return cudaSuccess;
}

// What touch() does. Copies may reach the host and other GPUs, which kernels may not.
std::byte* use(const void* address, size_t bytes, Access access, bool is_copy) {
  if (bytes == 0) return nullptr;
  Lock lock = locked();
  const std::string& name = running().task->name;
  const Region* region = overlapping(address);
  if (!holds(region, address, bytes)) die(name + " uses memory that is not pinned or on a GPU");
  if (region->device != running().device && !is_copy)
    die(name + " uses memory that is not on its GPU");
  check_for_race(address, bytes, access);
  return inside(region, address);
}

// A driver may keep pinned pages from forked children, so no child may rely on them.
void advise_whole_pages(const Region& region, int advice) {
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t begin = (region.begin + page - 1) / page * page, end = region.end / page * page;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

}  // namespace

std::byte* touch(const void* address, size_t bytes, Access access) {
  return use(address, bytes, access, /*is_copy=*/false);
}

std::byte* peek(const void* address) {
  Lock lock = locked();
  const Region* region = overlapping(address);
  return region ? inside(region, address) : nullptr;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
  ENTER(true);
  return bytes ? allocate(address, bytes, current_device()) : (*address = nullptr, cudaSuccess);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  ENTER(true);
  return bytes ? allocate(address, bytes, kHost) : (*address = nullptr, cudaSuccess);
}

cudaError_t cudaFree(void* address) {
  ENTER(true);
  return release(address, /*is_host=*/false);
}

cudaError_t cudaFreeHost(void* address) {
  ENTER(true);
  return release(address, /*is_host=*/true);
}

cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) {
  *unused = kDeviceBytes - state().allocated[current_device()];
  *total = kDeviceBytes;
  return enter(true);
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  ENTER(true);
  Lock lock = locked();
  if (!address || !bytes) return fail(cudaErrorInvalidValue);
  if (overlapping(address, bytes)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  if (setting("EMULATE_NO_REGISTER", 0)) return fail(cudaErrorMemoryAllocation);
  const auto begin = reinterpret_cast<uintptr_t>(address);
  state().regions[begin] = {begin, begin + bytes, kHost, static_cast<std::byte*>(address), true};
  advise_whole_pages(state().regions[begin], MADV_DONTFORK);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  ENTER(true);
  Lock lock = locked();
  const Region* region = overlapping(address);
  if (!region || !region->is_registered || region->bytes != address)
    return fail(cudaErrorHostMemoryNotRegistered);
  advise_whole_pages(*region, MADV_DOFORK);
  state().regions.erase(region->begin);
  return cudaSuccess;
}

// A driver would go on using the old pages for whatever is mapped there next.
int munmap(void* address, size_t bytes) noexcept {
  if (is_started()) {
    Lock lock = locked();
    if (overlapping(address, bytes)) die("memory is unmapped while it is still pinned");
  }
  return syscall(SYS_munmap, address, bytes);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  ENTER(false);
  Lock lock = locked();
  *attributes = {cudaMemoryTypeUnregistered, cudaInvalidDeviceId};
  if (const Region* region = overlapping(address)) {
    const bool is_host = region->device == kHost;
    void* same = const_cast<void*>(address);
    *attributes = {is_host ? cudaMemoryTypeHost : cudaMemoryTypeDevice,
                   is_host ? current_device() : region->device,
                   has_context_on_this_thread() ? same : nullptr, is_host ? same : nullptr};
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t handle) {
  ENTER(true);
  if (bytes == 0) return cudaSuccess;
  Lock lock = locked();
  Stream* stream = resolve(handle);
  const Region *source = overlapping(from), *target = overlapping(to);
  if ((source && !holds(source, from, bytes)) || (target && !holds(target, to, bytes)))
    return fail(cudaErrorInvalidValue);
  // Pageable memory is done with on return. Only a small source can be staged without a wait.
  std::vector<char> staged;
  if (!source && bytes > 64 << 10) drain(lock, stream);
  if (!source)
    staged.assign(static_cast<const char*>(from), static_cast<const char*>(from) + bytes);
  enqueue(stream, source && target ? "memcpy" : "pageable memcpy", [=, staged = std::move(staged)] {
    const void* data = source ? static_cast<void*>(use(from, bytes, kRead, true)) : staged.data();
    memmove(target ? use(to, bytes, kWrite, true) : to, data, bytes);
  });
  if (!target) drain(lock, stream);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

}  // extern "C"
