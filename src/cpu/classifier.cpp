#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace kiln::cpu {

bool classifier(Call& call, const Classifier& op) {
  if (call.dry()) return true;
  const int64_t cols = op.logits.cols();
  for_pieces(op.logits.rows(), 1, [&](int64_t row, int64_t) {
    float* logits = op.logits.as<float>() + row * cols;
    const int32_t target = op.targets.as<int32_t>()[row];
    const bool scored = target != kNoTarget;
    const float lse = scored ? log_sum_exp(logits, op.vocab) : 0;
    op.losses.as<float>()[row] = scored ? lse - logits[target] : 0;
    if (op.scale == 0) return;
    if (scored) {
      exp_in_place(logits, op.vocab, lse, op.scale);
      logits[target] -= op.scale;
    }
    std::fill(logits + (scored ? op.vocab : 0), logits + cols, 0.0F);
  });
  return true;
}

}  // namespace kiln::cpu
