#include "ops/divergence.h"
#include <vector>
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

/// Returns the row's loss. `u` may be null, and otherwise gets the gradient.
float row_divergence(const Divergence& op, int64_t row, float* u) {
  const float* student = op.logits.as<float>() + row * op.logits.cols();
  std::vector<float> capped;
  for (int64_t i = 0; i < op.vocab && op.cap > 0; ++i)
    capped.push_back(op.cap * std::tanh(student[i] / op.cap));
  if (op.cap > 0) student = capped.data();
  const float* teacher = op.teacher_logits.as<float>() + row * op.teacher_logits.cols();
  const float of_student = log_sum_exp(student, op.vocab);
  const float of_teacher = log_sum_exp(teacher, op.vocab);
  double loss = 0;
  double total = 0;
  for (int64_t i = 0; i < op.vocab; ++i) {
    const DivergenceForm::Terms terms =
        op.form.of(student[i] - of_student, teacher[i] - of_teacher);
    loss += terms.loss;
    total += terms.u;
    if (u != nullptr) u[i] = terms.u;
  }
  for (int64_t i = 0; i < op.vocab && u != nullptr; ++i) {
    const float share = op.cap > 0 ? student[i] / op.cap : 0;
    u[i] = op.loss_weights.as<float>()[row] * (1 - share) * (1 + share) *
           (u[i] - simd_exp(student[i] - of_student) * static_cast<float>(total));
  }
  return static_cast<float>(loss);
}

bool divergence(Call& call, const Divergence& op) {
  if (call.dry()) return true;
  const int64_t cols = op.logits.cols();
  for_pieces(op.logits.rows(), 1, [&](int64_t row, int64_t) {
    float* gradient = op.dlogits ? op.dlogits.as<float>() + row * cols : nullptr;
    if (gradient != nullptr) std::fill_n(gradient, cols, 0.0F);
    op.losses.as<float>()[row] =
        op.targets.as<int32_t>()[row] == kNoTarget ? 0 : row_divergence(op, row, gradient);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", divergence, {"loss_weights", "dlogits", "vocab", "beta", "cap"})});
});

}  // namespace
}  // namespace kiln::cpu
