// The two kernels that run: ddpsync's, from the project's own header, and torch.cuda._sleep's.
#include <thread>

#include "copy/gpu_threads.h"
#include "device.h"

namespace emulator {
namespace {

using namespace ddpsync::gpu;

// Checks the memory that a task spans, and points the task at where the host finds it.
void relocate(Task& task) {
  const int64_t load = task.quads ? 4 * task.width : task.width;
  if (reinterpret_cast<uintptr_t>(task.from) % load ||
      reinterpret_cast<uintptr_t>(task.to) % task.width) {
    die("ddpsync_pack uses a misaligned address");
  }
  const int64_t last = source_of(task, task.plane - 1) + (task.cycles - 1) * task.cycle_stride;
  task.from = touch(task.from, (task.quads ? 4 * task.plane : last + 1) * task.width, kRead);
  task.to = touch(task.to, task.cycles * task.plane * task.width, kWrite);
}

void pack(Launch launch, dim3 grid, dim3 block) {
  for (int i = 0; i < launch.count; ++i) relocate(launch.tasks[i]);
  for (uint32_t index = grid.x; index-- > 0;) {
    for (unsigned thread = 0; thread < block.x; ++thread) run_thread(launch, index, thread);
  }
}

}  // namespace

Work find_kernel(const std::string& name, dim3 grid, dim3 block, void** arguments) {
  const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  if (has("spin_kernel")) {
    const std::chrono::nanoseconds time(*static_cast<int64_t*>(arguments[0]) / 2);  // at 2 GHz
    return [=] { std::this_thread::sleep_for(time); };
  }
  if (!has("ddpsync_pack")) return {};
  return [=, launch = *static_cast<Launch*>(arguments[0])] { pack(launch, grid, block); };
}

}  // namespace emulator
