#include "ops/routing.h"
#include "lab/float64/arithmetic.h"
#include "ops/cross_entropy.h"

namespace kiln::lab::float64 {
namespace {

/// Replaces each row by its softmax.
Vector softmax_of(Vector z, int64_t cols) {
  for (int64_t first = 0; first < std::ssize(z); first += cols) {
    const double lse = log_sum_exp(&z[first], cols);
    for (int64_t i = first; i < first + cols; ++i) z[i] = std::exp(z[i] - lse);
  }
  return z;
}

/// Where in a matrix (N, E) each pick lies.
std::vector<int64_t> cells_of(const Vector& picks, int64_t each, int64_t experts) {
  std::vector<int64_t> cells;
  for (const double expert : picks)
    cells.push_back(std::ssize(cells) / each * experts + whole(expert));
  return cells;
}

/// The gates before the rule's scales, each in its expert's column.
Vector shares_of(const RoutingRule& rule, const Tensor& picks, int64_t experts, Values& v) {
  const Vector& p = v["probabilities"];
  const std::vector<int64_t> cells = cells_of(v["picks"], picks.cols(), experts);
  Vector sums(picks.rows());
  Vector shares(p.size());
  for (const int64_t cell : cells) sums[cell / experts] += p[cell];
  for (const int64_t cell : cells)
    shares[cell] = p[cell] / (rule.renormalise ? sums[cell / experts] : 1);
  return shares;
}

Vector scaled(Vector matrix, const Vector& by) {
  for (std::size_t i = 0; i < matrix.size() && !by.empty(); ++i) matrix[i] *= by[i % by.size()];
  return matrix;
}

void compute(const Route& op, Values& v) {
  const int64_t experts = op.logits.cols();
  Vector z = biased(v["logits"], v["router_bias"]);
  for (double& value : z) value *= op.rule.factor;
  for (int64_t token = 0; token < op.picks.rows(); ++token) {
    std::vector<int64_t> order(experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](int64_t e) { return z[token * experts + e]; });
    std::copy_n(order.begin(), op.picks.cols(), &v["picks"][token * op.picks.cols()]);
  }
  v["probabilities"] = softmax_of(z, experts);
  const Vector& spread = v["spread"] =
      scaled(shares_of(op.rule, op.picks, experts, v), v["scales"]);
  std::ranges::transform(cells_of(v["picks"], op.picks.cols(), experts), v["gates"].begin(),
                         [&](int64_t cell) { return spread[cell]; });
}

/// The whole gradient of the gates, each in its expert's column.
Vector incoming_gradient(const RouteBackward& op, Values& v) {
  Vector gradient(op.dlogits.size());
  auto dgate = v["dgates"].begin();
  for (const int64_t cell : cells_of(v["picks"], op.picks.cols(), op.dlogits.cols()))
    gradient[cell] = *dgate++ + (op.dspread ? v["dspread"][cell] : 0);
  return gradient;
}

/// The balancing loss is the dot product of this and the probabilities.
Vector balance_gradient(const RouteBackward& op, Values& v) {
  const int64_t experts = op.dlogits.cols();
  const double tokens =
      std::accumulate(v["pooled"].begin(), v["pooled"].end(), 0.0) / real(op.picks.cols());
  Vector gradient(op.dlogits.size());
  for (int64_t i = 0; op.balance.pooled && i < op.dlogits.size(); ++i)
    gradient[i] = op.balance.weight * real(experts) * v["pooled"][i % experts] / tokens *
                  v["counted"][i / experts] / tokens;
  return gradient;
}

void compute(const RouteBackward& op, Values& v) {
  const int64_t experts = op.dlogits.cols();
  const Vector& p = v["probabilities"];
  const Vector shares = shares_of(op.rule, op.picks, experts, v);
  const Vector dgates = incoming_gradient(op, v);
  Vector& dlogits = v["dlogits"];
  const auto add_softmax_gradient = [&](const Vector& y, const Vector& dy) {
    for (int64_t first = 0; first < std::ssize(y); first += experts) {
      const double mean = std::inner_product(&y[first], &y[first] + experts, &dy[first], 0.0);
      for (int64_t i = first; i < first + experts; ++i)
        dlogits[i] += op.rule.factor * y[i] * (dy[i] - mean);
    }
  };
  add_softmax_gradient(op.rule.renormalise ? shares : p, scaled(dgates, v["scales"]));
  add_softmax_gradient(p, balance_gradient(op, v));
  v["scale_shares"] = scaled(shares, dgates);
}

/// "logits" is a change to the logits that gave the probabilities.
double objective(const RouteBackward& op, Values& v) {
  Vector z = v["probabilities"];
  for (std::size_t i = 0; i < z.size(); ++i)
    z[i] = std::log(z[i]) + op.rule.factor * v["logits"][i];
  v["probabilities"] = softmax_of(z, op.dlogits.cols());
  return dot(scaled(shares_of(op.rule, op.picks, op.dlogits.cols(), v), v["scales"]),
             incoming_gradient(op, v)) +
         dot(v["probabilities"], balance_gradient(op, v));
}

void compute(const MarkCounted& op, Values& v) {
  const int64_t seq = op.targets.cols();
  for (int64_t i = 0; i < op.targets.size(); ++i) {
    const int64_t start = op.sequence_starts ? whole(v["sequence_starts"][i]) : 0;
    if (v["targets"][i] != kNoTarget)
      std::fill_n(&v["counted"][i - i % seq + start], i % seq - start + 1, 1);
  }
}

void compute(const TallyRoutes& op, Values& v) {
  const int64_t experts = op.pooled.size();
  Vector& load = v["load"];
  for (const int64_t cell : cells_of(v["picks"], op.picks.cols(), experts))
    load[cell % experts] += v["counted"][cell / experts];
  for (int64_t i = 0; i < op.probabilities.size(); ++i)
    load[experts + i % experts] += v["counted"][i / experts] * v["probabilities"][i];
  v["pooled"] = biased(v["pooled"], load);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<Route>(compute), reference<RouteBackward>(compute, objective),
                     reference<MarkCounted>(compute), reference<TallyRoutes>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
