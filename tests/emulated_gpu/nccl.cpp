// NCCL's collectives, through shared memory, queued on the caller's stream.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <random>
#include <vector>

#include "device.h"

using namespace emulator;

constexpr int kMostRanks = 8;
constexpr size_t kChunk = 1 << 20;

struct Mailbox {
  std::atomic<uint64_t> barriers;
  std::atomic<bool> has_aborted;
  char label[128];
  alignas(16) std::byte chunk[kChunk];
};

struct ncclComm {
  std::string name;
  int rank, size, device, splits = 0;
  Mailbox* boxes;
  cudaEvent_t last;  // NCCL runs a communicator's calls in order, whatever their streams
  std::atomic<ncclResult_t> error = ncclSuccess;

  // Whether this rank waits for one that has aborted, which NCCL's sockets would notice.
  bool has_lost_a_peer() const {
    return std::any_of(boxes, boxes + size, [&](const Mailbox& peer) {
      return peer.has_aborted && peer.barriers < boxes[rank].barriers;
    });
  }

  // As with NCCL, a rank whose peer has died waits until it is aborted.
  bool barrier() {
    const uint64_t count = ++boxes[rank].barriers;
    for (int peer = 0; peer < size; ++peer) {
      while (!error && boxes[peer].barriers < count) usleep(100);
    }
    return !error;
  }

  // Posts `data`, if any, chunk by chunk. `take(offset, bytes)` then reads the ranks' chunks.
  template <class Take>
  void exchange(const std::string& label, const void* data, size_t bytes, Take take) {
    snprintf(boxes[rank].label, sizeof(Mailbox::label), "%s of %zu bytes", label.c_str(), bytes);
    for (size_t offset = 0; offset < bytes; offset += kChunk) {
      const size_t part = std::min(kChunk, bytes - offset);
      if (data) memcpy(boxes[rank].chunk, static_cast<const std::byte*>(data) + offset, part);
      if (!barrier()) return;
      for (int peer = 0; peer < size; ++peer) {
        if (strcmp(boxes[peer].label, boxes[rank].label))
          die(std::string("NCCL: ") + boxes[rank].label + " meets " + boxes[peer].label);
      }
      take(offset, part);
      if (!barrier()) return;
    }
  }

  template <class T>
  std::vector<T> gather_on_host(const T& value) {
    std::vector<T> values(size);
    exchange("setup", &value, sizeof value, [&](size_t, size_t) {
      for (int peer = 0; peer < size; ++peer)
        memcpy(&values[peer], boxes[peer].chunk, sizeof value);
    });
    return values;
  }

  ncclResult_t queue(cudaStream_t stream, const char* what, Work work) {
    int callers;
    if (error || cudaGetDevice(&callers)) return ncclInvalidUsage;
    const bool failed = cudaSetDevice(device) || cudaStreamWaitEvent(stream, last, 0) ||
                        launch(stream, what, std::move(work)) || cudaEventRecord(last, stream);
    cudaSetDevice(callers);
    return failed ? ncclUnhandledCudaError : ncclSuccess;
  }
};

namespace {

const char* last_error = "";

template <class Visit>
auto with_type(ncclDataType_t type, Visit visit) {  // gives the stored and the computing type
  switch (type) {
    case ncclInt8:
      return visit(int8_t{}, int64_t{});
    case ncclUint8:
      return visit(uint8_t{}, int64_t{});
    case ncclInt32:
      return visit(int32_t{}, int64_t{});
    case ncclInt64:
      return visit(int64_t{}, int64_t{});
    case ncclFloat16:
      return visit(__half{}, float{});
    case ncclBfloat16:
      return visit(__nv_bfloat16{}, float{});
    case ncclFloat32:
      return visit(float{}, float{});
    case ncclFloat64:
      return visit(double{}, double{});
    default:
      die("NCCL's type " + std::to_string(type) + " is not emulated");
  }
}

size_t width(ncclDataType_t type) {
  return with_type(type, [](auto stored, auto) { return sizeof stored; });
}

// `to` is null on ranks that get no result.
void reduce(ncclComm* comm, const std::byte* from, std::byte* to, size_t bytes, ncclDataType_t type,
            ncclRedOp_t op) {
  if (op > ncclAvg) die("NCCL's custom reductions are not emulated");
  const std::string label = "reduction " + std::to_string(op) + " in type " + std::to_string(type);
  comm->exchange(label, from, bytes, [&](size_t offset, size_t part) {
    with_type(type, [&]<class Stored, class Wide>(Stored, Wide) {
      for (size_t i = 0; to && i < part / sizeof(Stored); ++i) {
        Wide all = reinterpret_cast<Stored*>(comm->boxes[0].chunk)[i];
        for (int peer = 1; peer < comm->size; ++peer) {
          const Wide one = reinterpret_cast<Stored*>(comm->boxes[peer].chunk)[i];
          all = op == ncclProd  ? all * one
                : op == ncclMax ? std::max(all, one)
                : op == ncclMin ? std::min(all, one)
                                : all + one;
        }
        reinterpret_cast<Stored*>(to + offset)[i] = op == ncclAvg ? all / comm->size : all;
      }
    });
  });
}

ncclResult_t join(ncclComm_t* result, const std::string& name, int size, int rank) {
  if (size > kMostRanks) return ncclInvalidArgument;
  const int file = shm_open(name.c_str(), O_CREAT | O_RDWR, 0600);
  if (file < 0 || ftruncate(file, size * sizeof(Mailbox))) return ncclSystemError;
  void* boxes = mmap(nullptr, size * sizeof(Mailbox), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (boxes == MAP_FAILED) return ncclSystemError;
  auto* comm = new ncclComm{name, rank, size, 0, 0, static_cast<Mailbox*>(boxes)};
  if (cudaGetDevice(&comm->device) || cudaEventCreateWithFlags(&comm->last, 0))
    return ncclUnhandledCudaError;
  const std::string host = getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : "";
  auto gpus = comm->gather_on_host(std::hash<std::string>()(host) + physical_device());
  shm_unlink(name.c_str());
  std::ranges::sort(gpus);
  if (std::ranges::adjacent_find(gpus) != gpus.end()) {
    last_error = "Duplicate GPU detected";  // as NCCL words it
    return ncclInvalidUsage;
  }
  *result = comm;
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof *id, "/cuda-emulator-%d-%x", getpid(), std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return join(comm, id.internal, size, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part, ncclConfig_t*) {
  cudaEventSynchronize(comm->last);
  const std::string name = comm->name + "." + std::to_string(comm->splits++);
  int size = 0, rank = 0;
  for (const auto& [its_color, its_key, peer] :
       comm->gather_on_host(std::array{color, key, comm->rank})) {
    size += its_color == color;
    rank += its_color == color && std::pair(its_key, peer) < std::pair(key, comm->rank);
  }
  if (color == NCCL_SPLIT_NOCOLOR) {
    *part = nullptr;
    return ncclSuccess;
  }
  return join(part, name + "-" + std::to_string(color), size, rank);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return comm && cudaEventSynchronize(comm->last) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return ncclCommFinalize(comm);
}
ncclResult_t ncclGroupStart() {
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  comm->error = ncclInvalidUsage;
  comm->boxes[comm->rank].has_aborted = true;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) {
  return last_error;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  if (!comm) return ncclInvalidArgument;
  *error = !comm->error && comm->has_lost_a_peer() ? ncclRemoteError : comm->error.load();
  return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return comm->queue(stream, "ncclBroadcast", [=, bytes = count * width(type)] {
    const bool is_root = comm->rank == root;
    std::byte* result = is_root && from == to ? nullptr : touch(to, bytes, kWrite);
    comm->exchange("broadcast from " + std::to_string(root),
                   is_root ? touch(from, bytes, kRead) : nullptr, bytes,
                   [&](size_t offset, size_t part) {
                     if (result) memcpy(result + offset, comm->boxes[root].chunk, part);
                   });
  });
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return comm->queue(stream, "ncclAllGather", [=, bytes = count * width(type)] {
    std::byte* rows = touch(to, comm->size * bytes, kWrite);
    comm->exchange("all-gather", touch(from, bytes, kRead), bytes, [&](size_t offset, size_t part) {
      for (int peer = 0; peer < comm->size; ++peer)
        memcpy(rows + peer * bytes + offset, comm->boxes[peer].chunk, part);
    });
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return comm->queue(stream, "ncclAllReduce", [=, bytes = count * width(type)] {
    reduce(comm, touch(from, bytes, kRead), touch(to, bytes, kWrite), bytes, type, op);
  });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return comm->queue(stream, "ncclReduceScatter", [=, bytes = count * width(type)] {
    const std::byte* rows = touch(from, comm->size * bytes, kRead);
    for (int peer = 0; peer < comm->size; ++peer) {
      std::byte* result = peer == comm->rank ? touch(to, bytes, kWrite) : nullptr;
      reduce(comm, rows + peer * bytes, result, bytes, type, op);
    }
  });
}

}  // extern "C"

// The real library would take our communicator for one of its own.
#define REFUSE(name)                   \
  void refuse_##name() __asm__(#name); \
  void refuse_##name() {               \
    die(#name " is not emulated");     \
  }
REFUSE(ncclSend)
REFUSE(ncclRecv)
REFUSE(ncclReduce)
REFUSE(ncclGather)
REFUSE(ncclAlltoAll)
