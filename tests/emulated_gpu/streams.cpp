// Streams and events. Each stream has a thread, which runs its work as late as it may.
#include <thread>
#include <utility>
#include <vector>

#include "state.h"

using namespace emulator;

struct CUstream_st {
  int device = 0, priority = 0;
  uint64_t issued = 0, wanted = 0, done = 0, polls = 0;
  Clock clock;
  std::deque<Task> tasks;
  std::condition_variable wake;
};

struct CUevent_st {
  int device;
  unsigned flags;
  Stream* stream = nullptr;  // null until it is recorded
  Clock clock;
  std::shared_ptr<Time::time_point> time;
};

namespace emulator {
namespace {

struct State {
  std::condition_variable progress;
  std::vector<Stream*> used;
  Stream defaults[kMostDevices];
  Clock host;  // what the host has seen end
  int running = 0;
  bool is_exiting = false;
};

// Never destroyed, as torch makes calls until the process ends.
State& state() {
  static State* const instance = new State;
  return *instance;
}

thread_local Stream* running_on = nullptr;
thread_local Task* running_task = nullptr;

void await(Lock& lock, Stream* stream, uint64_t count) {
  stream->wanted = std::max(stream->wanted, count);
  stream->wake.notify_one();
  state().progress.wait(lock, [&] { return stream->done >= count; });
}

// Asking once changes nothing, but a loop that spins gets its work started.
cudaError_t poll(Stream* stream, Clock& clock) {
  if (stream->done >= clock[stream]) {
    state().host.join(clock);
    return cudaSuccess;
  }
  if (++stream->polls % 256 == 0) {
    stream->wanted = std::max(stream->wanted, clock[stream]);
    stream->wake.notify_one();
  }
  return cudaErrorNotReady;
}

void serve(Stream* stream) {
  Lock lock = locked();
  for (running_on = stream;;) {
    const bool is_wanted = stream->wanted > stream->done;
    if (stream->tasks.empty() || (!is_wanted && state().is_exiting)) {
      stream->wake.wait(lock);
    } else if (!is_wanted && Time::now() < stream->tasks.front().due) {
      stream->wake.wait_until(lock, stream->tasks.front().due);
    } else {
      running_task = &stream->tasks.front();
      ++state().running;
      lock.unlock();
      std::exchange(running_task->work, nullptr)();
      lock.lock();
      --state().running;
      stream->tasks.pop_front();
      ++stream->done;
      state().progress.notify_all();
    }
  }
}

void stop_streams() {  // before torch's libraries are torn down
  if (!is_started()) return;
  Lock lock = locked();
  state().is_exiting = true;
  state().progress.wait_for(lock, std::chrono::seconds(3), [] { return !state().running; });
}

}  // namespace

Stream* resolve(cudaStream_t stream) {
  if (stream && stream != cudaStreamLegacy) return stream;
  state().defaults[current_device()].device = current_device();
  return &state().defaults[current_device()];
}

void enqueue(Stream* stream, std::string name, Work work) {
  static const std::chrono::milliseconds delay(setting("EMULATE_DELAY_MS", 100));
  trace(name + " on GPU " + std::to_string(stream->device));
  if (stream->issued == 0) {
    state().used.push_back(stream);
    std::thread(serve, stream).detach();
    atexit(stop_streams);
  }
  stream->clock.join(state().host);
  stream->clock[stream] = ++stream->issued;
  if (stream->tasks.empty()) stream->wake.notify_one();
  stream->tasks.push_back({std::move(name), std::move(work), stream->clock, Time::now() + delay});
}

void drain(Lock& lock, Stream* stream) {
  const Clock clock = stream->clock;
  await(lock, stream, stream->issued);
  state().host.join(clock);
}

void drain_all(Lock& lock) {
  for (size_t i = 0; i < state().used.size(); ++i) drain(lock, state().used[i]);
}

Running running() {
  return {running_on, running_on->device, running_task};
}

cudaError_t launch(cudaStream_t handle, std::string name, Work work) {
  ENTER(true);
  Lock lock = locked();
  if (resolve(handle)->device != current_device()) return fail(cudaErrorInvalidResourceHandle);
  enqueue(resolve(handle), std::move(name), std::move(work));
  return cudaSuccess;
}

}  // namespace emulator

extern "C" {

cudaError_t cudaDeviceSynchronize() {
  ENTER(true);
  Lock lock = locked();
  for (size_t i = 0; i < state().used.size(); ++i) {
    if (state().used[i]->device == current_device()) drain(lock, state().used[i]);
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return enter(true);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  ENTER(true);
  if (flags != cudaStreamNonBlocking) die("blocking streams are not emulated");
  *stream = new Stream;
  (*stream)->device = current_device();
  (*stream)->priority = priority;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = resolve(stream)->priority;
  return enter(true);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ENTER(true);
  Lock lock = locked();
  drain(lock, resolve(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  ENTER(true);
  Lock lock = locked();
  return poll(resolve(stream), resolve(stream)->clock);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return enter(true);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return enter(false);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  ENTER(true);
  *event = new CUevent_st{current_device(), flags};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  ENTER(false);
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  ENTER(true);
  Lock lock = locked();
  Stream* stream = resolve(handle);
  if (stream->device != event->device) return fail(cudaErrorInvalidResourceHandle);
  event->time = std::make_shared<Time::time_point>();
  enqueue(stream, "event", [time = event->time] { *time = Time::now(); });
  event->stream = stream;
  event->clock = stream->clock;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  ENTER(false);
  Lock lock = locked();
  return event->stream ? poll(event->stream, event->clock) : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ENTER(false);
  Lock lock = locked();
  Clock clock = event->clock;
  if (event->stream) await(lock, event->stream, clock[event->stream]);
  state().host.join(clock);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->stream || !end->stream || start->device != end->device ||
      (start->flags | end->flags) & cudaEventDisableTiming) {
    return fail(cudaErrorInvalidResourceHandle);
  }
  if (cudaEventQuery(start) || cudaEventQuery(end)) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  ENTER(true);
  Lock lock = locked();
  if (!event->stream) return cudaSuccess;
  resolve(handle)->clock.join(event->clock);
  enqueue(resolve(handle), "wait", [other = event->stream, count = event->clock[event->stream]] {
    Lock lock = locked();
    await(lock, other, count);
  });
  return cudaSuccess;
}

}  // extern "C"
