#include "kiln/device.h"

#include <map>

#include "api/device_access.h"
#include "core/check.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace kiln {
namespace {

/// Dropped buffers wait here for a request of the same size, since freeing would stall the GPU.
struct Pool {
  std::multimap<int64_t, Tensor> idle;
  int64_t idle_bytes = 0;
};

/// Beyond this, a request that no idle buffer fits frees them all.
constexpr int64_t kMaxIdleBytes = int64_t{1} << 30;

}  // namespace

struct Device::State final : Allocator {
  explicit State(std::shared_ptr<Backend> owned) : backend(std::move(owned)) {}

  [[nodiscard]] Tensor allocate(const Shape& shape, DType dtype) override {
    const int64_t bytes = shape.size() * size_of(dtype);
    Tensor buffer;
    if (auto found = pool->idle.extract(bytes)) {
      buffer = found.mapped();
      pool->idle_bytes -= bytes;
    } else {
      if (!recording && pool->idle_bytes > kMaxIdleBytes) *pool = {};
      buffer = backend->allocate({bytes}, DType::kU8);
    }
    return {buffer.data(), shape, dtype, {buffer.data(), [home = pool, buffer](void*) {
                                            home->idle.emplace(buffer.bytes(), buffer);
                                            home->idle_bytes += buffer.bytes();
                                          }}};
  }

  std::shared_ptr<Backend> backend;
  std::shared_ptr<Pool> pool = std::make_shared<Pool>();
  bool recording = false;
};

Device::Device(std::shared_ptr<Backend> backend)
    : state_(std::make_shared<State>(std::move(backend))) {}

Device Device::cpu() { return Device(cpu::make_backend()); }
Device Device::cuda() { return Device(cuda::make_backend()); }
bool Device::has_cuda() { return !cuda::why_unavailable().has_value(); }

bool Device::is_gpu() const { return state_->backend->info().is_gpu; }
std::string Device::name() const { return state_->backend->info().name; }
CUstream_st* Device::stream() const {
  return static_cast<CUstream_st*>(state_->backend->native_stream(Stream::kMain));
}

Tensor Device::allocate(const Shape& shape, DType dtype) { return state_->allocate(shape, dtype); }
void Device::copy(const Tensor& from, const Tensor& to) { state_->backend->copy(from, to); }
void Device::zero(const Tensor& tensor) { state_->backend->fill_bytes(tensor, 0); }
void Device::synchronize() { state_->backend->synchronize(); }
bool Device::is_recording() const { return state_->recording; }

Graph Device::record(const std::function<void()>& work) {
  if (state_->recording) fail("this device is recording already");
  // A graph keeps using its temporaries' addresses, so it gets a pool that nothing else draws on.
  const auto own_pool = std::make_shared<Pool>();
  const std::shared_ptr<Pool> shared_pool = std::exchange(state_->pool, own_pool);
  state_->recording = true;
  const std::shared_ptr<void> restore(nullptr, [&](void*) {
    state_->pool = shared_pool;
    state_->recording = false;
  });
  return Graph([state = state_, own_pool, replay = state_->backend->record(work)] { replay(); });
}

Device DeviceAccess::wrap(std::shared_ptr<Backend> backend) { return Device(std::move(backend)); }
Backend& DeviceAccess::backend(const Device& device) { return *device.state_->backend; }
Allocator& DeviceAccess::memory(const Device& device) { return *device.state_; }

}  // namespace kiln
