#include "ops/fp8.h"

#include <numbers>

#include "ops/executor.h"

namespace kiln {

void cast_with_own_scale(Executor& executor, const Tensor& x, const Fp8Tensor& cast) {
  executor.fill_bytes(cast.amax, 0);
  executor.fill_bytes(cast.scale, 0);
  executor.run(Fp8Cast{x, {{}, {}, cast.scale, cast.amax}});
  executor.run(Fp8Rescale{cast.amax, cast.scale});
  executor.run(Fp8Cast{x, cast});
}

float Fp8Dither::multiplier(const StepClock* clock) {
  const double turns = std::numbers::phi * static_cast<double>(clock != nullptr ? clock->step : 0);
  return static_cast<float>(std::exp2(std::floor(turns) - turns));
}

}  // namespace kiln
