#include <cmath>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace kiln::cpu {

bool classifier(Call& call, const CrossEntropy& op) {
  if (call.dry()) return true;
  const int64_t cols = op.logits.cols();
  for_pieces(op.logits.rows(), 1, [&](int64_t row, int64_t) {
    float* logits = op.logits.as<float>() + row * cols;
    const int32_t target = op.targets.as<int32_t>()[row];
    const bool scored = target != kNoTarget;
    const auto [largest, sum] = scored ? sum_of_exps(logits, op.vocab) : ExpSum{};
    op.losses.as<float>()[row] =
        scored ? static_cast<float>(largest - logits[target] + std::log(sum)) : 0;
    if (op.scale == 0) return;
    if (scored) {
      exp_in_place(logits, op.vocab, largest, static_cast<float>(op.scale / sum));
      logits[target] -= op.scale;
    }
    std::fill(logits + (scored ? op.vocab : 0), logits + cols, 0.0F);
  });
  return true;
}

}  // namespace kiln::cpu
