#include "ops/cross_entropy.h"

#include <algorithm>

#include "ops/executor.h"
#include "ops/matmul.h"

namespace kiln {
namespace {

bool head_loss(Call& call, const HeadLoss& op) {
  const Tensor logits = call.scratch({op.x.rows(), op.weight.rows()}, op.x.dtype());
  call.executor().run(Matmul{op.x, op.weight, {}, logits});
  call.executor().run(CrossEntropy{logits, op.targets, op.loss_weights, op.losses, op.vocab});
  call.executor().run(MatmulInputGrad{logits, op.weight, op.dx});
  if (op.dweight) call.executor().run(MatmulWeightGrad{logits, op.x, op.dweight, op.accumulate});
  return true;
}

bool in_working_precision(Call& call, const Fp8HeadLoss& op) {
  call.executor().run(op.plain);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kUnfused,
                 {variant("unfused", head_loss, {"vocab", "no dweight", "accumulate"}),
                  variant("unfused", in_working_precision, {kPassedOn})});
});

}  // namespace

int64_t head_chunk_rows(int64_t rows, int64_t padded_vocab, int64_t least_rows) {
  // 8192 rows of GPT-2's logits are enough to fill a GPU in all three of the head's matmuls.
  constexpr int64_t kMaxLogits = int64_t{8192} * 50304;
  constexpr int64_t kTileRows = 256;
  const int64_t chunks =
      ceil_div(rows * padded_vocab, std::max(kMaxLogits, least_rows * padded_vocab));
  return std::min(rows, round_up(ceil_div(rows, chunks), kTileRows));
}

}  // namespace kiln
