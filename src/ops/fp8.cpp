#include "ops/fp8.h"

#include "ops/executor.h"

namespace kiln {

void cast_with_own_scale(Executor& executor, const Tensor& x, const Fp8Tensor& cast) {
  executor.fill_bytes(cast.amax, 0);
  executor.fill_bytes(cast.scale, 0);
  executor.run(Fp8Cast{x, {{}, {}, cast.scale, cast.amax}});
  executor.run(Fp8Rescale{cast.amax, cast.scale});
  executor.run(Fp8Cast{x, cast});
}

}  // namespace kiln
