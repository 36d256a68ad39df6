#include "ops/cross_entropy.h"

#include <algorithm>

#include "ops/convert.h"
#include "ops/executor.h"
#include "ops/matmul.h"

namespace kiln {
namespace {

bool head_loss_with(DType of_logits, Call& call, const HeadLoss& op) {
  Executor& executor = call.executor();
  const Tensor logits = call.scratch({op.x.rows(), op.weight.rows()}, of_logits);
  executor.run(Matmul{op.x, op.weight, {}, logits});
  executor.run(CrossEntropy{logits, op.targets, op.loss_weights, op.losses, op.vocab, op.cap});
  if (!op.dx) return true;
  Tensor dlogits = logits;
  if (of_logits != op.x.dtype()) {
    dlogits = call.scratch(logits.shape(), op.x.dtype());
    executor.run(Convert{logits, dlogits});
  }
  head_backward(executor, op, dlogits);
  return true;
}

bool head_loss(Call& call, const HeadLoss& op) {
  return head_loss_with(op.dx ? op.x.dtype() : DType::kF32, call, op);
}

/// Like the FP8 kernel that it stands in for, this rounds no logit. Rounding one of 16 to bf16
/// would change its probability by up to 3%.
bool without_fp8(Call& call, const Fp8HeadLoss& op) {
  return head_loss_with(DType::kF32, call, op.plain);
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kUnfused,
      {variant(
           "unfused", head_loss,
           {"vocab", "cap", "no loss_weights", "no dx", "no dweight", "accumulate", "selector"}),
       variant("unfused", without_fp8, {"vocab", "no dweight", "accumulate", "selector"})});
});

}  // namespace

void head_backward(Executor& executor, const HeadLoss& op, Tensor dlogits) {
  executor.run(MatmulInputGrad{dlogits, op.weight, op.dx});
  if (op.selector) {
    const Tensor selected = executor.allocate({op.x.rows(), op.selector.cols()}, op.x.dtype());
    executor.run(MatmulInputGrad{dlogits, op.selector, selected});
    dlogits = selected;
  }
  if (op.dweight) executor.run(MatmulWeightGrad{dlogits, op.x, op.dweight, op.accumulate});
}

int64_t head_chunk_rows(int64_t rows, int64_t padded_vocab, int64_t least_rows) {
  // 8192 rows of GPT-2's logits are enough to fill a GPU in all three of the head's matmuls.
  constexpr int64_t kMaxLogits = int64_t{8192} * 50304;
  constexpr int64_t kTileRows = 256;
  const int64_t chunks =
      ceil_div(rows * padded_vocab, std::max(kMaxLogits, least_rows * padded_vocab));
  return std::min(rows, round_up(ceil_div(rows, chunks), kTileRows));
}

}  // namespace kiln
