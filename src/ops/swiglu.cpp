#include "ops/swiglu.h"

#include "ops/executor.h"
#include "ops/matmul.h"

namespace kiln {
namespace {

// The low-rank term goes first. Its matmul then only writes the output, and the large matmul, which
// is bound by arithmetic, reads it for free.

bool forward(Call& call, const MatmulSwiglu& op) {
  if (op.term) call.executor().run(Matmul{op.term.left, op.term.right, {}, op.pre});
  call.executor().run(Matmul{op.x, op.weight, {}, op.pre, static_cast<bool>(op.term)});
  call.executor().run(Swiglu{op.pre, op.y, op.gelu});
  return true;
}

Tensor half_as_wide(Call& call, const Tensor& pre) {
  return call.scratch(pre.shape().with(-1, pre.cols() / 2), pre.dtype());
}

bool backward(Call& call, const MatmulSwigluBackward& op) {
  const Tensor dy = half_as_wide(call, op.pre);
  if (op.term) call.executor().run(MatmulInputGrad{op.term.left, op.term.right, dy});
  call.executor().run(MatmulInputGrad{op.dy, op.weight, dy, static_cast<bool>(op.term)});
  call.executor().run(SwigluBackward{dy, op.pre, op.dpre, op.y, op.gelu});
  return true;
}

bool fp8_forward(Call& call, const Fp8MatmulSwiglu& op) {
  const Tensor y = op.y ? op.y : half_as_wide(call, op.pre);
  if (op.term) call.executor().run(Matmul{op.term.left, op.term.right, {}, op.pre});
  call.executor().run(Fp8Matmul{op.product, {}, op.pre, static_cast<bool>(op.term)});
  call.executor().run(Swiglu{op.pre, y, op.gelu});
  if (op.cast) call.executor().run(Fp8Cast{y, op.cast});
  return true;
}

bool fp8_backward(Call& call, const Fp8MatmulSwigluBackward& op) {
  const Tensor dy = half_as_wide(call, op.pre);
  const Tensor dpre = op.dpre ? op.dpre : call.scratch(op.pre.shape(), op.pre.dtype());
  if (op.term) call.executor().run(MatmulInputGrad{op.term.left, op.term.right, dy});
  call.executor().run(Fp8Matmul{op.product, {}, dy, static_cast<bool>(op.term)});
  call.executor().run(SwigluBackward{dy, op.pre, dpre, op.y, op.gelu});
  if (op.cast) call.executor().run(Fp8Cast{dpre, op.cast});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kUnfused,
      {variant("unfused", forward, {"gelu", "left", "right"}),
       variant("unfused", backward, {"gelu", "left", "right", "y"}),
       variant("unfused", fp8_forward,
               {"gelu", "left", "right", "y", "no rows", "no columns", "no scale", "no amax"}),
       variant("unfused", fp8_backward,
               {"gelu", "left", "right", "dpre", "y", "no rows", "no columns", "no scale",
                "no amax"})});
});

}  // namespace
}  // namespace kiln
