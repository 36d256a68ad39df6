#include "lab/float64/arithmetic.h"
#include "ops/global_norm.h"
#include "ops/muon.h"
#include "ops/outlier_check.h"

namespace kiln::lab::float64 {
namespace {

void compute(const GlobalNorm& /*op*/, Values& v) {
  v["norm"][0] = std::sqrt(std::inner_product(v["x"].begin(), v["x"].end(), v["x"].begin(), 0.0));
}

void compute(const AdamW& op, Values& v) {
  const AdamWSettings& s = op.settings;
  const double t = real(op.clock->step + 1);
  for (int64_t i = 0; i < op.master.size(); ++i) {
    const double g = v["grad"][i] * std::min(1.0, s.clip / v["norm"][0]);
    const double m = v["m"][i] = s.beta1 * v["m"][i] + (1.0 - s.beta1) * g;
    const double square = v["v"][i] = s.beta2 * v["v"][i] + (1.0 - s.beta2) * g * g;
    const double direction = m / (1 - std::pow(s.beta1, t)) /
                             (std::sqrt(square / (1 - std::pow(s.beta2, t))) + s.epsilon);
    const double decay = v["decays"][i / kParameterGranule] * s.weight_decay;
    v["master"][i] -=
        op.clock->learning_rate * (op.rate_factor * direction + decay * v["master"][i]);
  }
  v["rounded"] = v["master"];
}

Vector orthogonalised(Vector x, int64_t rows, int64_t cols) {
  const double norm = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
  for (double& value : x) value /= norm;
  const bool tall = rows > cols;
  const int64_t side = std::min(rows, cols);
  for (int step = 0; step < 5; ++step) {
    Vector gram(side * side);
    Vector polynomial(side * side);
    if (tall) add_product(gram, side, rows, flipped(x, cols), plain(x, cols));
    if (!tall) add_product(gram, side, cols, plain(x, cols), flipped(x, cols));
    add_product(polynomial, side, side, plain(gram, side), flipped(gram, side));
    for (int64_t i = 0; i < side * side; ++i)
      polynomial[i] = (i % (side + 1) == 0 ? 3.4445 : 0) - 4.775 * gram[i] + 2.0315 * polynomial[i];
    Vector next(x.size());
    add_product(next, cols, side, plain(tall ? x : polynomial, side),
                plain(tall ? polynomial : x, cols));
    x = next;
  }
  return x;
}

void compute(const Muon& op, Values& v) {
  const double momentum = op.settings.momentum;
  const double rate = double{op.clock->learning_rate} * op.settings.rate_factor;
  const double clipping = std::min(1.0, op.shared.clip / v["norm"][0]);
  for (int64_t first = op.offset; first < op.master.size(); first += op.master.cols()) {
    const double* grad = &v["grad"][first];
    double* m = &v["m"][first];
    double* master = &v["master"][first];
    Vector x(op.rows * op.cols);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      m[i] = std::lerp(grad[i] * clipping, m[i], momentum);
      x[i] = std::lerp(grad[i] * clipping, m[i], momentum);
    }
    x = orthogonalised(x, op.rows, op.cols);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      master[i] -= rate * (op.shared.weight_decay * master[i] +
                           0.2 * std::sqrt(std::max(op.rows, op.cols)) * x[i]);
    }
    if (op.rounded) std::copy_n(master, x.size(), &v["rounded"][first]);
  }
}

void compute(const OutlierCheck&, Values& v) {
  const double loss = dot(v["losses"], v["loss_weights"]);
  const int64_t place = whole(v["count"][0]++) % kOutlierWindow;
  for (int64_t which = 0; which < 2; ++which) {
    double* ring = &v["windows"][which * kOutlierWindow];
    ring[place] = which == 0 ? loss : v["norm"][0];
    const double mean = std::accumulate(ring, ring + kOutlierWindow, 0.0) / kOutlierWindow;
    const double square =
        std::inner_product(ring, ring + kOutlierWindow, ring, 0.0) / kOutlierWindow;
    v["z"][which] = (ring[place] - mean) / std::sqrt(square - mean * mean);
  }
  v["checked_norm"] = v["norm"];
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<GlobalNorm>(compute), reference<AdamW>(compute),
                     reference<Muon>(compute), reference<OutlierCheck>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
