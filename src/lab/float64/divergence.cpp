#include "ops/divergence.h"
#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

Vector softmax_of(const double* logits, int64_t count) {
  const double lse = log_sum_exp(logits, count);
  Vector p(logits, logits + count);
  for (double& value : p) value = std::exp(value - lse);
  return p;
}

/// One token's term, and its derivative by s.
std::pair<double, double> term_of(double beta, double s, double t) {
  if (beta == 0) return {t * std::log(t / s), -t / s};
  if (beta == 1) return {s * std::log(s / t), std::log(s / t) + 1};
  const double m = (1 - beta) * s + beta * t;
  return {beta * t * std::log(t / m) + (1 - beta) * s * std::log(s / m),
          (1 - beta) * std::log(s / m)};
}

void compute(const Divergence& op, Values& v) {
  for (int64_t row = 0; row < op.logits.rows(); ++row) {
    if (v["targets"][row] < 0) continue;
    Vector logits = rows_of(v["logits"], op.logits.cols(), {row, 1});
    for (double& logit : logits) logit = op.cap > 0 ? op.cap * std::tanh(logit / op.cap) : logit;
    const Vector s = softmax_of(logits.data(), op.vocab);
    const Vector t = softmax_of(&v["teacher_logits"][row * op.teacher_logits.cols()], op.vocab);
    Vector slopes;
    double& loss = v["losses"][row] = 0;
    for (int64_t i = 0; i < op.vocab; ++i) {
      const auto [term, slope] = term_of(op.form.beta, s[i], t[i]);
      loss += term;
      slopes.push_back(slope);
    }
    if (!op.dlogits) continue;
    const double mean_slope = dot(s, slopes);
    const double weight = v["loss_weights"][row];
    double* dlogits = &v["dlogits"][row * op.logits.cols()];
    for (int64_t i = 0; i < op.vocab; ++i)
      dlogits[i] = weight * s[i] * (slopes[i] - mean_slope) *
                   (op.cap > 0 ? 1 - std::pow(logits[i] / op.cap, 2) : 1);
  }
}

double objective(const Divergence& op, Values& v) {
  compute(op, v);
  return dot(v["losses"], v["loss_weights"]);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<Divergence>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
