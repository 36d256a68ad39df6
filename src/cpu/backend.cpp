#include "cpu/backend.h"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "core/check.h"
#include "core/host_tensor.h"
#include "cpu/blas.h"

namespace kiln::cpu {
namespace {

class ClockEvent final : public Event {
 public:
  void record(Stream /*stream*/) override { time_ = std::chrono::steady_clock::now(); }
  void wait_event(Stream /*stream*/) override {}
  void wait() override {}
  [[nodiscard]] double milliseconds_since(const Event& earlier) const override {
    const auto elapsed = time_ - dynamic_cast<const ClockEvent&>(earlier).time_;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

 private:
  std::chrono::steady_clock::time_point time_;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend() {
    set_up_blas();
    info_.name = fmt::format("CPU ({} threads)", omp_get_max_threads());
    info_.cache_bytes = std::max<int64_t>(sysconf(_SC_LEVEL3_CACHE_SIZE), 8 << 20);
  }

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] MemoryInfo memory() const override {
    const int64_t total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return {free_host_memory(), total};
  }

  [[nodiscard]] const std::vector<Variant>& variants() const override {
    static const std::vector<Variant> all = registered_variants({Tier::kCpu, Tier::kUnfused});
    return all;
  }

  [[nodiscard]] Tensor allocate(const Shape& shape, DType dtype) override {
    return host_tensor(shape, dtype);
  }
  [[nodiscard]] Tensor allocate_staging(const Shape& shape, DType dtype) override {
    return host_tensor(shape, dtype);
  }

  void copy(const Tensor& from, const Tensor& to) override {
    check_copy(from, to);
    if (from.data() == to.data()) return;
    // On all threads, because the lab takes this for the machine's bandwidth.
    constexpr int64_t kPiece = 16 << 20;
    const int64_t bytes = from.bytes();
#pragma omp parallel for if (bytes > kPiece)
    for (int64_t at = 0; at < bytes; at += kPiece) {
      std::memcpy(static_cast<char*>(to.data()) + at, static_cast<const char*>(from.data()) + at,
                  std::min(kPiece, bytes - at));
    }
  }
  void fill_bytes(const Tensor& tensor, uint8_t value) override {
    std::memset(tensor.data(), value, tensor.bytes());
  }
  void synchronize() override {}
  [[nodiscard]] std::unique_ptr<Event> make_event() override {
    return std::make_unique<ClockEvent>();
  }

 private:
  DeviceInfo info_;
};

}  // namespace

std::unique_ptr<Backend> make_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace kiln::cpu
