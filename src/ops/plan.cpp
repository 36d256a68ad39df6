#include "ops/plan.h"

#include <algorithm>

#include "core/check.h"
#include "core/format_bytes.h"

namespace kiln {
namespace {

Tensor allocate_if_it_fits(Backend& backend, int64_t bytes) {
  if (bytes > usable_bytes(backend)) {
    reject("this {}; try a smaller batch or shorter rows", describe_shortfall(backend, bytes));
  }
  return backend.allocate({bytes}, DType::kU8);
}

}  // namespace

int64_t plan_bytes(const Compute& compute, const std::function<void(Executor&)>& work) {
  ExecutorOptions options = compute.options;
  options.dry = true;
  options.observer = nullptr;
  Arena arena;
  Executor executor(*compute.backend, arena, options);
  work(executor);
  return arena.peak_bytes();
}

int64_t usable_bytes(const Backend& backend) {
  constexpr int64_t kReserve = 512 << 20;
  return std::max<int64_t>(0, backend.memory().free - kReserve);
}

std::string describe_shortfall(const Backend& backend, int64_t needed) {
  return fmt::format("needs {}, and {} is free on {}", format_bytes(needed),
                     format_bytes(usable_bytes(backend)), backend.info().name);
}

Workspace::Workspace(const Compute& compute, int64_t bytes)
    : backend_(compute.backend),
      arena_(allocate_if_it_fits(*backend_, bytes)),
      executor_(*backend_, arena_, compute.options) {}

}  // namespace kiln
