#include "ops/gelu.h"

#include "ops/executor.h"
#include "ops/matmul.h"

namespace kiln {
namespace {

bool forward(Call& call, const MatmulGelu& op) {
  call.executor().run(Matmul{op.x, op.weight, op.bias, op.pre});
  call.executor().run(Gelu{op.pre, op.y});
  return true;
}

bool backward(Call& call, const MatmulGeluBackward& op) {
  call.executor().run(MatmulInputGrad{op.dy, op.weight, op.dpre});
  call.executor().run(GeluBackward{op.dpre, op.pre, op.dpre});
  if (op.dbias) call.executor().run_on_side_stream(BiasGrad{op.dpre, op.dbias, op.accumulate});
  return true;
}

bool fp8_forward(Call& call, const Fp8MatmulGelu& op) {
  const Tensor y = call.scratch(op.pre.shape(), op.pre.dtype());
  call.executor().run(Fp8Matmul{op.product, op.bias, op.pre});
  call.executor().run(Gelu{op.pre, y});
  call.executor().run(Fp8Cast{y, op.cast});
  return true;
}

bool fp8_backward(Call& call, const Fp8MatmulGeluBackward& op) {
  const Tensor dpre = call.scratch(op.pre.shape(), op.pre.dtype());
  call.executor().run(Fp8Matmul{op.product, {}, dpre});
  call.executor().run(GeluBackward{dpre, op.pre, dpre});
  if (op.dbias) call.executor().run(BiasGrad{dpre, op.dbias, op.accumulate});
  call.executor().run(Fp8Cast{dpre, op.cast});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kUnfused, {variant("unfused", forward, {"no bias"}),
                                  variant("unfused", backward, {"no dbias", "accumulate"}),
                                  variant("unfused", fp8_forward, {"no bias"}),
                                  variant("unfused", fp8_backward, {"no dbias", "accumulate"})});
});

}  // namespace

}  // namespace kiln
