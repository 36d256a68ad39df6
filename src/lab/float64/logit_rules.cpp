#include "ops/logit_rules.h"
#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

void compute(const AdjustLogits& op, Values& v) {
  const int64_t vocab = op.tallies.cols();
  Vector& adjusted = v["adjusted"] = v["logits"];
  Vector& tallies = v["tallies"];
  const Vector& biases = v["biases"];
  const Vector& masks = v["masks"];
  for (int64_t row = 0; row < op.logits.rows(); ++row) {
    const int64_t slot = whole(v["slots"][row]);
    if (slot < 0) continue;
    const Vector penalties = rows_of(v["penalties"], kPenaltyFloats, {row, 1});
    if (v["tokens"][row] < real(vocab)) tallies[slot * vocab + whole(v["tokens"][row])] += 2;
    for (int64_t id = 0; id < vocab; ++id) {
      double& logit = adjusted[row * op.logits.cols() + id];
      const double tally = tallies[slot * vocab + id];
      if (tally > 0) logit *= std::pow(penalties[0], logit > 0 ? -1 : 1);
      if (tally >= 2) logit -= penalties[1] + std::floor(tally / 2) * penalties[2];
      logit += biases[slot * vocab + id];
      const int64_t byte = whole(masks[slot * op.masks.cols() + id / 8]);
      if (std::isfinite(logit) && (byte >> id % 8) % 2 == 0) logit = kForbiddenLogit;
    }
  }
}

void compute(const ScoreTokens& op, Values& v) {
  const int64_t ring = op.ids.shape()[1];
  for (int64_t row = 0; row < op.logits.rows(); ++row) {
    const double* logits = &v["logits"][row * op.logits.cols()];
    std::vector<int64_t> ids(op.vocab);
    std::iota(ids.begin(), ids.end(), 0);
    std::ranges::sort(ids, {}, [&](int64_t id) { return std::pair(-logits[id], id); });
    ids.insert(ids.begin(), whole(v["tokens"][row]));
    const double shift = log_sum_exp(logits, op.vocab);
    const int64_t place = (row * ring + whole(v["positions"][row] - 1) % ring) * op.ids.cols();
    for (int64_t i = 0; i <= std::min(whole(v["wanted"][row]), op.vocab); ++i) {
      v["ids"][place + i] = real(ids[i]);
      v["logprobs"][place + i] = logits[ids[i]] - shift;
    }
  }
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<AdjustLogits>(compute), reference<ScoreTokens>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
