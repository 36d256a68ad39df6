#include "ops/adapter.h"

#include "ops/executor.h"
#include "ops/matmul.h"

namespace kiln {
namespace {

/// The term goes first. Its matmul then only writes the output, and the large matmul, which is
/// bound by arithmetic, reads it on the way.
template <class TypedOp>
void write_term(Call& call, const TypedOp& op) {
  op.is_gradient ? call.executor().run(MatmulInputGrad{op.term.left, op.term.right, op.y})
                 : call.executor().run(Matmul{op.term.left, op.term.right, {}, op.y});
}

bool adapted_matmul(Call& call, const AdaptedMatmul& op) {
  write_term(call, op);
  op.is_gradient ? call.executor().run(MatmulInputGrad{op.x, op.weight, op.y, true})
                 : call.executor().run(Matmul{op.x, op.weight, op.bias, op.y, true});
  return true;
}

bool fp8_adapted_matmul(Call& call, const Fp8AdaptedMatmul& op) {
  write_term(call, op);
  call.executor().run(Fp8Matmul{op.product, op.bias, op.y, true});
  return true;
}

bool adapter_forward(Call& call, const AdapterForward& op) {
  call.executor().run(Matmul{op.x, op.a, {}, op.low_rank});
  if (op.cast) call.executor().run(Fp8Cast{op.x, op.cast});
  return true;
}

bool adapter_backward(Call& call, const AdapterBackward& op) {
  Executor& executor = call.executor();
  const Tensor matrix = call.scratch({op.dy.cols(), op.low_rank.cols()}, op.b.dtype());
  const Tensor dmatrix = call.scratch(matrix.shape());
  executor.run(BlockDiagonal{op.b, matrix, op.places, op.factor});
  executor.run(MatmulInputGrad{op.dy, matrix, op.dlow_rank});
  executor.run_on_side_stream(MatmulWeightGrad{op.dy, op.low_rank, dmatrix});
  executor.run_on_side_stream(
      BlockDiagonalBackward{dmatrix, op.db, op.places, op.factor, op.accumulate});
  if (op.cast) executor.run(Fp8Cast{op.dy, op.cast});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kUnfused,
      {variant("unfused", adapted_matmul, {"left", "right", "bias", "is_gradient"}),
       variant("unfused", fp8_adapted_matmul, {"left", "right", "bias", "is_gradient"}),
       variant("unfused", adapter_forward, {"rows", "scale", "amax", "in order"}),
       variant("unfused", adapter_backward,
               {"places", "factor", "accumulate", "rows", "scale", "amax", "in order"})});
});

}  // namespace
}  // namespace kiln
