// What each GPU thread does. It is plain C++, so that tests can run it on the host, thread by
// thread. See Note [Cycle-major copy].
#pragma once

#include "copy/job.h"

#ifdef __CUDACC__
#define DDPSYNC_DEVICE __device__ __forceinline__
#define DDPSYNC_UNROLL _Pragma("unroll")
#else
#define DDPSYNC_DEVICE inline
#define DDPSYNC_UNROLL
#endif

namespace ddpsync::gpu {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;  // loads that a thread issues before its first store
constexpr int kWordsPerBlock = kThreads * kInFlight;

// A job whose planes are adjacent, counted in words of `width` bytes.
struct Task {
  const void* from;
  void* to;
  int64_t plane, unit, cycles, row_stride, cycle_stride;
  uint32_t first_block;
  uint8_t width;
  bool quads;  // a row is four adjacent cycles, which one load can fetch
};

// The kernel's one parameter, which may take 4 KiB. It goes by value, so a launch needs no table in
// memory, and a CUDA graph can replay it.
struct Launch {
  static constexpr int kCapacity = 63;
  Task tasks[kCapacity];
  int count;
  uint32_t blocks;
};
static_assert(sizeof(Launch) <= 4096);

inline Task task_for(const CopyJob& job, uint32_t first_block) {
  const auto from = reinterpret_cast<int64_t>(job.from);
  const int64_t offsets =
      from | reinterpret_cast<int64_t>(job.to) | job.unit | job.row_stride | job.cycle_stride | 16;
  const int64_t width = offsets & -offsets;
  const bool quads = job.unit == width && width <= 8 && job.cycle_stride == width &&
                     job.row_stride == 4 * width && job.cycles <= 4 && from % (4 * width) == 0 &&
                     job.rows * job.row_stride <= job.readable;
  return {job.from,
          job.to,
          job.rows * job.unit / width,
          job.unit / width,
          job.cycles,
          job.row_stride / width,
          job.cycle_stride / width,
          first_block,
          static_cast<uint8_t>(width),
          quads};
}

inline std::vector<Launch> plan_launches(const std::vector<CopyJob>& jobs) {
  std::vector<Launch> launches;
  for (const CopyJob& job : jobs) {
    if (job.bytes() == 0) continue;
    if (launches.empty() || launches.back().count == Launch::kCapacity) launches.emplace_back();
    Launch& launch = launches.back();
    const Task& task = launch.tasks[launch.count++] = task_for(job, launch.blocks);
    launch.blocks += (task.plane + kWordsPerBlock - 1) / kWordsPerBlock;
  }
  return launches;
}

template <class Word, int kCount>
struct alignas(sizeof(Word) * kCount) Words {
  Word at[kCount];
};

template <class Word>
DDPSYNC_DEVICE void copy_quads(const Task& task, int64_t first) {
  const auto* from = static_cast<const Words<Word, 4>*>(task.from);
  auto* to = static_cast<Word*>(task.to);
  Words<Word, 4> loaded[kInFlight] = {};
  DDPSYNC_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    if (first + i * kThreads < task.plane) loaded[i] = from[first + i * kThreads];
  }
  DDPSYNC_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t word = first + i * kThreads;
    DDPSYNC_UNROLL
    for (int cycle = 0; cycle < 4; ++cycle) {
      if (word < task.plane && cycle < task.cycles)
        to[cycle * task.plane + word] = loaded[i].at[cycle];
    }
  }
}

DDPSYNC_DEVICE int64_t source_of(const Task& task, int64_t word) {
  // The two common cases avoid a 64-bit division.
  if (task.unit == 1) return word * task.row_stride;
  if (task.unit == task.plane) return word;
  return word / task.unit * task.row_stride + word % task.unit;
}

// Takes all cycles of one word before the next word, while its cache lines are still there.
template <class Word>
DDPSYNC_DEVICE void copy_words(const Task& task, int64_t word) {
  const auto* from = static_cast<const Word*>(task.from);
  auto* to = static_cast<Word*>(task.to);
  int64_t cycle = 0;
  for (int64_t round = 0; round < task.cycles && word < task.plane; ++round) {
    Word loaded[kInFlight] = {};
    int64_t target[kInFlight];
    DDPSYNC_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      target[i] = word < task.plane ? cycle * task.plane + word : -1;
      if (target[i] >= 0) loaded[i] = from[source_of(task, word) + cycle * task.cycle_stride];
      if (++cycle == task.cycles) {
        cycle = 0;
        word += kThreads;
      }
    }
    DDPSYNC_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (target[i] >= 0) to[target[i]] = loaded[i];
    }
  }
}

template <class Word>
DDPSYNC_DEVICE void copy_narrow(const Task& task, int64_t first) {
  task.quads ? copy_quads<Word>(task, first) : copy_words<Word>(task, first);
}

DDPSYNC_DEVICE void run_thread(const Launch& launch, uint32_t block, int thread) {
  int low = 0;
  for (int high = launch.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (launch.tasks[middle].first_block <= block) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const Task task = launch.tasks[low];
  const int64_t first = static_cast<int64_t>(block - task.first_block) * kWordsPerBlock + thread;
  switch (task.width) {
    case 1:
      return copy_narrow<uint8_t>(task, first);
    case 2:
      return copy_narrow<uint16_t>(task, first);
    case 4:
      return copy_narrow<uint32_t>(task, first);
    case 8:
      return copy_narrow<uint64_t>(task, first);
    default:
      return copy_words<Words<uint32_t, 4>>(task, first);
  }
}

// Defined in gpu.cu.
void launch_kernel(const Launch& launch, void* stream);

}  // namespace ddpsync::gpu
