#include "ops/preference.h"
#include <complex>
#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

using Complex = std::complex<double>;

Complex pair_loss(const PreferenceLoss& form, Complex chosen, Complex rejected, double reference) {
  const auto log_sigmoid = [](Complex x) {
    return x.real() > 0 ? -std::log(1.0 + std::exp(-x)) : x - std::log(1.0 + std::exp(x));
  };
  const auto log_odds = [](Complex log_p) { return log_p - std::log(1.0 - std::exp(log_p)); };
  const double beta = form.beta;
  const Complex delta = chosen - rejected - reference;
  if (form.kind == PreferenceKind::kSampled)
    return delta.real() > std::log(3) ? 0 : -std::exp(delta);
  if (form.kind == PreferenceKind::kKto) return std::exp(log_sigmoid(-beta * delta));
  if (form.kind == PreferenceKind::kIpo) return (delta - 1 / (2 * beta)) * (delta - 1 / (2 * beta));
  if (form.kind == PreferenceKind::kOrpo)
    return -beta * log_sigmoid(log_odds(chosen) - log_odds(rejected) - reference);
  return -log_sigmoid(beta * delta - double{form.margin});
}

/// The derivatives come from a complex step: f′(x) = Im f(x + ih) / h, with no cancellation.
void compute(const PreferenceWeights& op, Values& v) {
  constexpr Complex kStep(0, 1e-30);
  const Vector& sides = v["sides"];
  const auto first_of = [&](int64_t i) { return i - i % op.losses.cols() + whole(v["starts"][i]); };
  Vector chosen(sides.size());
  Vector rejected(sides.size());
  Vector references(sides.size());
  for (int64_t i = 0; i < op.losses.size(); ++i) references[first_of(i)] += v["references"][i];
  for (int64_t i = 0; i < op.losses.size(); ++i)
    (sides[i] > 0 ? chosen : rejected)[first_of(i)] -= std::abs(sides[i]) * v["losses"][i];
  for (int64_t i = 0; i < op.losses.size(); ++i) {
    const int64_t first = first_of(i);
    const Complex loss =
        pair_loss(op.loss, chosen[first] - std::max(sides[i], 0.0) * kStep,
                  rejected[first] + std::min(sides[i], 0.0) * kStep, references[first]);
    v["weights"][i] = v["base_weights"][i] + v["shares"][first] * loss.imag() / kStep.imag();
  }
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<PreferenceWeights>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
