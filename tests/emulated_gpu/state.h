// What the files of the CUDA runtime share. One mutex guards all of it.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "device.h"

namespace emulator {

using Time = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;
using Stream = CUstream_st;

constexpr int kMostDevices = 8;
constexpr size_t kDeviceBytes = size_t{16} << 30;

// For each stream, how many of its tasks are sure to have ended before some point.
struct Clock : std::map<Stream*, uint64_t> {
  void join(const Clock& other) {
    for (const auto& [stream, count] : other) (*this)[stream] = std::max((*this)[stream], count);
  }
};

struct Task {
  std::string name;
  Work work;
  Clock clock;
  Time::time_point due;
};

// devices.cpp

Lock locked();
// Starts each call of the runtime. It fails in a forked child, and may make a context.
cudaError_t enter(bool needs_context);
// Keeps `error` for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);
// Whether this process has made a call, as opposed to its parent.
bool is_started();
int current_device();
bool has_context_on_this_thread();

#define ENTER(needs_context) \
  if (const cudaError_t error = enter(needs_context)) return error

// streams.cpp. Callers hold the lock.

Stream* resolve(cudaStream_t stream);
void enqueue(Stream* stream, std::string name, Work work);
// Has the host wait for all work on one stream, or on every stream.
void drain(Lock& lock, Stream* stream);
void drain_all(Lock& lock);

// The queued work that this thread is running.
struct Running {
  Stream* stream;
  int device;
  const Task* task;
};
Running running();

// races.cpp. Callers hold the lock.

// Ends the process if the running work shares these bytes with unordered work, and either writes.
void check_for_race(const void* address, size_t bytes, Access access);

// report.cpp

int setting(const char* name, int otherwise);
void trace(const std::string& message);

}  // namespace emulator
