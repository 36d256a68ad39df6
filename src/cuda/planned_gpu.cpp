#include "cuda/planned_gpu.h"

#include <algorithm>

#include "core/check.h"
#include "ops/attention.h"
#include "ops/delta_net.h"

namespace kiln::cuda {
namespace {

/// The scratch of an op's CUDA kernels, where it is large enough to count.
int64_t scratch_bytes(const Op& op) {
  constexpr int64_t kBlasWorkspace = 32 << 20;
  // DeltaNet keeps a state and its gradient for each 64 tokens, which are each twice the size of
  // those tokens' values, and as much again for its updates and their weights.
  constexpr int64_t kDeltaCopies = 6;
  if (const auto* attention = op.get_if<AttentionBackward>())
    return attention->dy.size() * size_of(DType::kF32);  // The sums for dQ.
  if (const auto* delta = op.get_if<DeltaRuleBackward>()) return kDeltaCopies * delta->dy.bytes();
  return op.flops() > 0 ? kBlasWorkspace : 0;
}

bool take_scratch(Call& call, const Op& op) {
  if (const int64_t bytes = scratch_bytes(op); bytes > 0)
    std::ignore = call.scratch({bytes}, DType::kU8);
  return true;
}

/// Each op is unfused if it can be. The CPU has all other ops, so its variants give their names.
std::vector<Variant> planned_variants() {
  std::vector<Variant> all = registered_variants({Tier::kUnfused});
  for (const Variant& each : registered_variants({Tier::kCpu}))
    all.push_back({each.op, "planned", {kPassedOn}, Use::kAutomatic, take_scratch});
  return all;
}

class UnusedEvent final : public Event {
 public:
  void record(Stream /*stream*/) override {}
  void wait_event(Stream /*stream*/) override {}
  void wait() override {}
  [[nodiscard]] double milliseconds_since(const Event& /*earlier*/) const override { return 0; }
};

class PlannedGpu final : public Backend {
 public:
  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] MemoryInfo memory() const override { return {kAnyMemory, kAnyMemory}; }
  [[nodiscard]] const std::vector<Variant>& variants() const override { return variants_; }
  [[nodiscard]] std::unique_ptr<Event> make_event() override {
    return std::make_unique<UnusedEvent>();
  }

  Tensor allocate(const Shape& /*shape*/, DType /*dtype*/) override { refuse(); }
  Tensor allocate_staging(const Shape& /*shape*/, DType /*dtype*/) override { refuse(); }
  void copy(const Tensor& /*from*/, const Tensor& /*to*/) override { refuse(); }
  void fill_bytes(const Tensor& /*tensor*/, uint8_t /*value*/) override { refuse(); }
  void synchronize() override { refuse(); }

 private:
  [[noreturn]] static void refuse() {
    reject("this dry run must take some steps, as --minutes does, and this machine has no GPU");
  }

  DeviceInfo info_{"a GPU that is not here", true, {}, {}, 0, true};
  std::vector<Variant> variants_ = planned_variants();
};

}  // namespace

std::unique_ptr<Backend> make_planned_gpu() { return std::make_unique<PlannedGpu>(); }

bool is_planned_gpu(const Backend& backend) {
  return dynamic_cast<const PlannedGpu*>(&backend) != nullptr;
}

}  // namespace kiln::cuda
