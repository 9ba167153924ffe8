// Runs random jobs through the CPU copy and through the GPU kernel's threads, against the formula
// in Note [Cycle-major copy]. Buffers have their exact size, so AddressSanitizer sees any overrun.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>

#include "copy/gpu_threads.h"

using namespace ddpsync;

std::mt19937_64 generator(0);

int64_t pick(std::initializer_list<int64_t> values) {
  return values.begin()[generator() % values.size()];
}

struct Buffer {
  std::unique_ptr<void, decltype(&free)> memory{nullptr, free};
  std::byte* data;

  Buffer(int64_t offset, int64_t size) {
    void* aligned = nullptr;
    if (posix_memalign(&aligned, 64, offset + size) != 0) abort();
    memory.reset(aligned);
    data = static_cast<std::byte*>(aligned) + offset;
    std::generate_n(data, size, [] { return static_cast<std::byte>(generator()); });
  }
};

CopyJob random_job(std::vector<Buffer>& buffers) {
  const int64_t width = pick({1, 2, 4, 8, 16}), held = pick({1, 2, 3, 4, 4, 4, 5, 6, 7, 8, 21});
  CopyJob job{};
  job.unit = width * pick({1, 1, 1, 1, 1, 3, 8, 25});
  job.rows = pick({0, 1, 2, 15, 64, 65, 257, 1024, 1025, 2100});
  if (job.rows <= 2) job.unit *= pick({1, 1500});
  job.cycles = 1 + generator() % held;
  job.cycle_stride = job.unit * pick({1, 1, 1, 1, 0, 2});
  job.row_stride =
      (job.cycle_stride * held + width * pick({0, 0, 0, 1})) * pick({1, 1, 1, 1, 1, 0});
  job.plane_stride = job.rows * job.unit;
  job.around_cache = pick({0, 1});
  const int64_t last_cycle = pick({job.cycles, held}) - 1;
  job.readable = std::max<int64_t>(job.rows - 1, 0) * job.row_stride +
                 last_cycle * job.cycle_stride + job.unit;
  job.from = buffers.emplace_back(width * pick({0, 0, 1, 3}), job.readable).data;
  job.to = buffers.emplace_back(width * pick({0, 0, 1}), job.bytes()).data;
  return job;
}

void verify_and_wipe(const std::vector<CopyJob>& jobs, const char* what) {
  for (const CopyJob& job : jobs) {
    for (int64_t cycle = 0; cycle < job.cycles; ++cycle) {
      for (int64_t row = 0; row < job.rows; ++row) {
        const std::byte* from = job.from + row * job.row_stride + cycle * job.cycle_stride;
        if (!std::equal(from, from + job.unit,
                        job.to + cycle * job.plane_stride + row * job.unit)) {
          std::printf("%s is wrong in row %ld, cycle %ld\n", what, row, cycle);
          std::exit(1);
        }
      }
    }
    std::fill_n(job.to, job.bytes(), std::byte{0});
  }
}

void run_all_threads(const gpu::Launch& launch) {
  for (uint32_t block = 0; block < launch.blocks; ++block) {
    for (int thread = 0; thread < gpu::kThreads; ++thread) gpu::run_thread(launch, block, thread);
  }
}

void check_plain_copies() {
  for (const int64_t bytes : {0, 1, 5000, 512 << 10, (1 << 20) + 7, (8 << 20) + 33}) {
    for (const int64_t offset : {0, 1, 48}) {
      const Buffer from(pick({0, 3}), bytes), to(offset, bytes);
      copy_from_memory(from.data, to.data, bytes);
      verify_and_wipe({plain_copy(from.data, to.data, bytes)}, "the plain copy");
    }
  }
}

int main() {
  check_plain_copies();
  int64_t total = 0, quads = 0;
  for (int round = 0; round < 120; ++round) {
    std::vector<Buffer> buffers;
    std::vector<CopyJob> jobs(pick({1, 2, 7, 7, 100})), pieces;
    for (CopyJob& job : jobs) job = random_job(buffers);
    total += jobs.size();

    for (const CopyJob& job : jobs) copy_on_cpu(job);
    verify_and_wipe(jobs, "the CPU copy");
    for (const CopyJob& job : jobs) split(job, 3000, pieces);
    for (const CopyJob& piece : pieces) copy_on_cpu(piece);
    verify_and_wipe(jobs, "the split copy");

    for (const gpu::Launch& launch : gpu::plan_launches(jobs)) {
      for (int i = 0; i < launch.count; ++i) quads += launch.tasks[i].quads;
      run_all_threads(launch);
    }
    verify_and_wipe(jobs, "the GPU kernel");
  }
  std::printf("%ld jobs are right, %ld of them by quads\n", total, quads);
  return quads > 0 ? 0 : 1;
}
