#include "cuda/runtime/gpu.h"

#include <nvtx3/nvToolsExt.h>

#include "core/check.h"
#include "core/format_bytes.h"
#include "cuda/runtime/cards.h"
#include "cuda/runtime/graph.h"
#include "system/environment.h"
#include "system/log.h"

namespace kiln::cuda {
namespace {

DeviceInfo info_of(const cudaDeviceProp& properties) {
  DeviceInfo info = info_by_name(static_cast<const char*>(properties.name));
  info.cache_bytes = properties.l2CacheSize;
  info.has_fp8 = 10 * properties.major + properties.minor >= 89;
  return info;
}

cudaDeviceProp current_properties() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the GPU");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "reading the GPU's properties");
  return properties;
}

/// Runs `call` as if no graph were being recorded. Allocation is safe then: it queues nothing.
template <class Call>
cudaError_t despite_capture(const Call& call) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t status = call();
  cudaThreadExchangeStreamCaptureMode(&mode);
  return status;
}

class StreamEvent final : public Event {
 public:
  explicit StreamEvent(const Gpu& gpu) : gpu_(gpu), event_(cuda::make_event()) {}

  void record(Stream which) override {
    check(cudaEventRecord(event_.get(), gpu_.stream(which)), "recording an event");
  }
  void wait_event(Stream which) override {
    check(cudaStreamWaitEvent(gpu_.stream(which), event_.get()), "ordering streams");
  }
  void wait() override { check(cudaEventSynchronize(event_.get()), "running kernels"); }
  [[nodiscard]] double milliseconds_since(const Event& earlier) const override {
    float elapsed = 0;
    check(cudaEventElapsedTime(&elapsed, dynamic_cast<const StreamEvent&>(earlier).event_.get(),
                               event_.get()),
          "reading a timer");
    return elapsed;
  }

 private:
  const Gpu& gpu_;
  OwnedEvent event_;
};

}  // namespace

Gpu::Gpu(const Options& options)
    : options_(options),
      portable_(environment("KILN_NO_HOPPER").value_or("0") != "0"),
      properties_(current_properties()),
      info_(info_of(properties_)),
      blas_(info_.name, options) {
  info_.has_fp8_head = info_.has_fp8_experts = runs_hopper_kernels();
  if (portable_) notice_once("KILN_NO_HOPPER is set, so the kernels for Hopper are off");
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "reading stream priorities");
  for (const Stream which : {Stream::kMain, Stream::kSide, Stream::kExchange}) {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                       which == Stream::kSide ? lowest : highest),
          "creating a stream");
    streams_.at(static_cast<std::size_t>(which)).reset(stream);
  }
  mailbox_ = allocate({kMailboxHeaderPacks + 2 * kMailboxPacks, 16}, DType::kU8);
  fill_bytes(mailbox_, 0);
}

int64_t Gpu::shared_bytes() const {
  constexpr int64_t kLeastOfAnyCard = 99 << 10;
  return portable_ ? kLeastOfAnyCard : static_cast<int64_t>(properties_.sharedMemPerBlockOptin);
}

Cudnn& Gpu::cudnn() {
  if (!cudnn_) cudnn_ = load_cudnn();
  return *cudnn_;
}

MemoryInfo Gpu::memory() const {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "reading free memory");
  return {static_cast<int64_t>(free), static_cast<int64_t>(total)};
}

const std::vector<Variant>& Gpu::variants() const {
  static const std::vector<Variant> all =
      registered_variants({Tier::kHopper, Tier::kLibrary, Tier::kGeneric, Tier::kUnfused});
  return all;
}

Tensor Gpu::allocate(const Shape& shape, DType dtype) {
  const int64_t bytes = shape.size() * size_of(dtype);
  void* data = nullptr;
  check(despite_capture([&] { return cudaMalloc(&data, bytes); }),
        "allocating " + format_bytes(bytes));
  return {data, shape, dtype, {data, [](void* owned) {
                                 despite_capture([&] { return cudaFree(owned); });
                               }}};
}

Tensor Gpu::allocate_staging(const Shape& shape, DType dtype) {
  void* data = nullptr;
  check(cudaMallocHost(&data, shape.size() * size_of(dtype)), "allocating pinned memory");
  return {data, shape, dtype, {data, cudaFreeHost}};
}

void Gpu::copy_on(Stream which, const Tensor& from, const Tensor& to) {
  check_copy(from, to);
  check(cudaMemcpyAsync(to.data(), from.data(), from.bytes(), cudaMemcpyDefault, stream(which)),
        "copying");
}

void Gpu::fill_bytes(const Tensor& tensor, uint8_t value) {
  check(cudaMemsetAsync(tensor.data(), value, tensor.bytes(), stream(Stream::kMain)), "filling");
}

void Gpu::synchronize() {
  check(cudaStreamSynchronize(stream(Stream::kMain)), "waiting for the GPU");
}

std::unique_ptr<Event> Gpu::make_event() { return std::make_unique<StreamEvent>(*this); }

Replay Gpu::record(const std::function<void()>& work) {
  return record_graph(stream(Stream::kMain), work);
}

void Gpu::begin_range(std::string_view name) { nvtxRangePushA(std::string(name).c_str()); }
void Gpu::end_range() { nvtxRangePop(); }

}  // namespace kiln::cuda
