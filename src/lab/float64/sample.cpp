#include "ops/sample.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

int64_t pick(Vector logits, const RowSampling& s, double draw) {
  if (!std::ranges::all_of(logits, [](double logit) { return std::isfinite(logit); }))
    return kNotFiniteToken;
  if (s.temperature == 0) return std::max_element(logits.begin(), logits.end()) - logits.begin();
  Vector best = logits;
  std::sort(best.rbegin(), best.rend());
  const auto weight_above = [&, top = best[0]](double floor, double logit) {
    return logit < floor ? 0 : std::exp((logit - top) / s.temperature);
  };
  const auto mass_above = [&](double floor) {
    double mass = 0;
    for (const double logit : best) mass += weight_above(floor, logit);
    return mass;
  };
  double floor =
      s.top_k > 0 && whole(s.top_k) < std::ssize(best) ? best[whole(s.top_k) - 1] : best.back();
  const double wanted = s.top_p * mass_above(floor);
  floor = *std::partition_point(best.begin(), best.end(),
                                [&](double logit) { return mass_above(logit) < wanted; });
  for (double& logit : logits)
    logit = weight_above(floor, logit) >= s.min_p ? weight_above(floor, logit) : 0;
  std::partial_sum(logits.begin(), logits.end(), logits.begin());
  return std::upper_bound(logits.begin(), logits.end(), draw * logits.back()) - logits.begin();
}

void compute(const Sample& op, Values& v) {
  for (int64_t row = 0; row < op.logits.rows(); ++row) {
    const double* logits = &v["logits"][row * op.logits.cols()];
    const int64_t place = row * op.draws.cols() + whole(v["positions"][row]++) % op.draws.cols();
    const auto setting = [&](int64_t i) {
      return static_cast<float>(v["settings"][row * kSamplingFloats + i]);
    };
    const RowSampling own{setting(0), setting(1), setting(2), setting(3)};
    v["history"][place] = real(pick({logits, logits + op.vocab}, own, v["draws"][place]));
    v["tokens"][row] = std::max(v["history"][place], 0.0);
  }
}

const Registration<Reference> kReferences([] { return std::vector{reference<Sample>(compute)}; });

}  // namespace
}  // namespace kiln::lab::float64
