#include "cuda/host_tasks.h"

#include <bit>
#include <map>
#include <utility>

#include "cuda/launch.cuh"

namespace narrows::cuda {
namespace {

/// Allows the calls that a capture on any thread would otherwise take for a mistake.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// A graph drops its memory on a thread that may not call CUDA, so blocks are kept for reuse and never freed.
std::shared_ptr<void> take_pinned(uint64_t bytes) {
  struct Unused {
    std::mutex mutex;
    std::multimap<uint64_t, void*> blocks;
  };
  static Unused& unused = *new Unused;  // CUDA's threads outlive static objects.
  void* data = nullptr;
  {
    const std::scoped_lock lock(unused.mutex);
    if (const auto block = unused.blocks.extract(bytes)) data = block.mapped();
  }
  if (data == nullptr) {
    const RelaxedCapture relaxed;
    check(cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped), "allocating pinned memory");
  }
  return {data, [bytes](void* block) {
            const std::scoped_lock lock(unused.mutex);
            unused.blocks.emplace(bytes, block);
          }};
}

/// Null unless the stream is capturing.
cudaGraph_t captured_graph(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, nullptr, &graph), "querying a stream");
  return status == cudaStreamCaptureStatusActive ? graph : nullptr;
}

cudaPointerAttributes attributes_of(const void* data) {
  cudaPointerAttributes attributes = {};
  check(cudaPointerGetAttributes(&attributes, data), "looking up an address");
  return attributes;
}

struct QueuedTask {
  std::function<void()> run;
  std::shared_ptr<void> memory;
};

void CUDART_CB run_task(void* task) { static_cast<QueuedTask*>(task)->run(); }
void CUDART_CB drop_task(void* task) { delete static_cast<QueuedTask*>(task); }

void CUDART_CB run_task_once(void* task) {
  run_task(task);
  drop_task(task);
}

}  // namespace

void* host_address(const void* data) {
  const cudaPointerAttributes attributes = attributes_of(data);
  return attributes.type == cudaMemoryTypeHost ? attributes.hostPointer : nullptr;
}

bool is_capturing(void* stream) { return captured_graph(stream) != nullptr; }

/// Each stream has its own, because a side stream stays in the capture that it has joined.
struct HostTask::SideStream {
  std::mutex mutex;
  cudaStream_t stream = nullptr;
  cudaEvent_t event = nullptr;
  /// By size, for the tasks outside graphs.
  std::map<uint64_t, std::shared_ptr<void>> memory;

  static SideStream& of(void* stream) {
    static auto& sides = *new std::map<std::pair<int, void*>, SideStream>;
    static std::mutex sides_mutex;
    int device = 0;
    check(cudaGetDevice(&device), "reading the current device");
    const std::scoped_lock lock(sides_mutex);
    SideStream& side = sides[{device, stream}];
    if (side.event == nullptr) {
      const RelaxedCapture relaxed;
      check(cudaStreamCreateWithFlags(&side.stream, cudaStreamNonBlocking), "making a stream");
      check(cudaEventCreateWithFlags(&side.event, cudaEventDisableTiming), "making an event");
    }
    return side;
  }

  void order(cudaStream_t first, cudaStream_t second) const {
    check(cudaEventRecord(event, first), "recording an event");
    check(cudaStreamWaitEvent(second, event), "waiting for an event");
  }
};

HostTask::HostTask(void* stream, int64_t bytes) : stream_(stream), side_(SideStream::of(stream)), turn_(side_.mutex) {
  const uint64_t size = std::bit_ceil(static_cast<uint64_t>(bytes));
  // A graph may be replayed on any stream.
  std::shared_ptr<void>& memory = is_capturing(stream) ? memory_ : side_.memory[size];
  if (memory == nullptr) memory = take_pinned(size);
  memory_ = memory;
}

void* HostTask::on_gpu() const { return attributes_of(memory_.get()).devicePointer; }

void HostTask::fork(std::function<void()> task) const {
  auto queued = std::make_unique<QueuedTask>(QueuedTask{std::move(task), memory_});
  side_.order(static_cast<cudaStream_t>(stream_), side_.stream);
  if (const cudaGraph_t graph = captured_graph(stream_)) {
    cudaUserObject_t owner = nullptr;
    check(cudaUserObjectCreate(&owner, queued.get(), drop_task, 1, cudaUserObjectNoDestructorSync), "keeping a task");
    QueuedTask* kept = queued.release();
    check(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove), "giving a task to its graph");
    return check(cudaLaunchHostFunc(side_.stream, run_task, kept), "capturing a task for the CPU");
  }
  check(cudaLaunchHostFunc(side_.stream, run_task_once, queued.get()), "queuing a task for the CPU");
  static_cast<void>(queued.release());
}

void HostTask::join() const { side_.order(side_.stream, static_cast<cudaStream_t>(stream_)); }

}  // namespace narrows::cuda
