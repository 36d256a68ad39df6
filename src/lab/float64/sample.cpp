#include "ops/sample.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

int64_t pick(Vector logits, const Sampling& s, double draw) {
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
  double floor = s.top_k > 0 && s.top_k < std::ssize(best) ? best[s.top_k - 1] : best.back();
  const double wanted = s.top_p * mass_above(floor);
  floor = *std::partition_point(best.begin(), best.end(),
                                [&](double logit) { return mass_above(logit) < wanted; });
  for (double& logit : logits) logit = weight_above(floor, logit);
  std::partial_sum(logits.begin(), logits.end(), logits.begin());
  return std::upper_bound(logits.begin(), logits.end(), draw * logits.back()) - logits.begin();
}

void compute(const Sample& op, Values& v) {
  for (int64_t row = 0; row < op.logits.rows(); ++row) {
    const double* logits = &v["logits"][row * op.logits.cols()];
    const int64_t place = row * op.draws.cols() + whole(v["positions"][row]++) % op.draws.cols();
    v["tokens"][row] = v["history"][place] =
        real(pick({logits, logits + op.vocab}, op.sampling, v["draws"][place]));
  }
}

const Registration<Reference> kReferences([] { return std::vector{reference<Sample>(compute)}; });

}  // namespace
}  // namespace kiln::lab::float64
