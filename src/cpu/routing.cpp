#include "ops/routing.h"
#include <cmath>
#include <numeric>
#include "core/host_tensor.h"
#include "cpu/simd.h"
#include "ops/cross_entropy.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kTokensAtOnce = 64;

template <class T>
std::span<T> row_of(const Tensor& matrix, int64_t row) {
  return {matrix.as<T>() + row * matrix.cols(), static_cast<std::size_t>(matrix.cols())};
}

template <class Body>
void for_each_token(const Tensor& picks, const Body& body) {
  for_pieces(picks.rows(), kTokensAtOnce, [&](int64_t first, int64_t count) {
    for (int64_t token = first; token < first + count; ++token) body(token);
  });
}

/// What the picks' probabilities are divided by.
float divisor_of(const RoutingRule& rule, std::span<const float> p,
                 std::span<const int32_t> picks) {
  float sum = 0;
  for (const int32_t expert : picks) sum += p[expert];
  return rule.renormalise ? sum : 1;
}

float scale_of(const RoutingRule& rule, int64_t expert) {
  return rule.scales ? rule.scales.as<float>()[expert] : 1;
}

void route_token(const Route& op, int64_t token) {
  const std::span<float> p = row_of<float>(op.probabilities, token);
  const std::span<int32_t> picks = row_of<int32_t>(op.picks, token);
  const float* bias = op.rule.bias.as<float>();
  std::vector<uint32_t> keys(p.size());
  std::ranges::copy(row_of<float>(op.logits, token), p.begin());
  for (std::size_t e = 0; e < p.size(); ++e) {
    p[e] = op.rule.factor * (p[e] + (bias != nullptr ? bias[e] : 0));
    keys[e] = routing_key(p[e]);
  }
  for (int32_t& pick : picks) {
    pick = static_cast<int32_t>(std::ranges::max_element(keys) - keys.begin());
    keys[pick] = 0;
  }
  const float largest = p[picks[0]];
  float sum = 0;
  for (float& value : p) sum += value = std::exp(value - largest);
  for (float& value : p) value /= sum;
  const float divisor = divisor_of(op.rule, p, picks);
  if (op.spread) std::ranges::fill(row_of<float>(op.spread, token), 0.0F);
  float* gate = row_of<float>(op.gates, token).data();
  for (const int32_t expert : picks) {
    *gate = p[expert] / divisor * scale_of(op.rule, expert);
    if (op.spread) row_of<float>(op.spread, token)[expert] = *gate;
    ++gate;
  }
}

bool route(Call& call, const Route& op) {
  if (!call.dry()) for_each_token(op.picks, [&](int64_t token) { route_token(op, token); });
  return true;
}

/// `slopes` is the gradient of the balancing loss by a counted token's probabilities.
void route_token_backward(const RouteBackward& op, int64_t token, std::span<const float> slopes) {
  const std::span<float> p = row_of<float>(op.probabilities, token);
  const std::span<int32_t> picks = row_of<int32_t>(op.picks, token);
  const float divisor = divisor_of(op.rule, p, picks);
  const float counted = op.balance.counted ? op.balance.counted.as<float>()[token] : 0;
  const float mean_slope = std::inner_product(p.begin(), p.end(), slopes.begin(), 0.0F);
  const std::span<float> dz = row_of<float>(op.dlogits, token);
  for (std::size_t e = 0; e < p.size(); ++e) dz[e] = counted * p[e] * (slopes[e] - mean_slope);
  if (op.scale_shares) std::ranges::fill(row_of<float>(op.scale_shares, token), 0.0F);
  float total = 0;
  const float* dgate = row_of<float>(op.dgates, token).data();
  for (const int32_t e : picks) {
    const float share =
        p[e] / divisor * (*dgate++ + (op.dspread ? row_of<float>(op.dspread, token)[e] : 0));
    if (op.scale_shares) row_of<float>(op.scale_shares, token)[e] = share;
    dz[e] += share * scale_of(op.rule, e);
    total += share * scale_of(op.rule, e);
  }
  for (int32_t e = 0; e < std::ssize(p); ++e) {
    const bool is_in_softmax = !op.rule.renormalise || std::ranges::count(picks, e) > 0;
    dz[e] = op.rule.factor * (dz[e] - (is_in_softmax ? p[e] / divisor * total : 0));
  }
}

bool route_backward(Call& call, const RouteBackward& op) {
  if (call.dry()) return true;
  std::vector<float> slopes(op.dlogits.cols());
  if (op.balance.pooled) {
    const std::span<float> pooled = elements<float>(op.balance.pooled);
    const float slope = balance_slope(op.balance.weight, static_cast<int>(pooled.size()),
                                      static_cast<int>(op.picks.cols()),
                                      std::accumulate(pooled.begin(), pooled.end(), 0.0F));
    std::ranges::transform(pooled, slopes.begin(), [slope](float picks) { return slope * picks; });
  }
  for_each_token(op.picks, [&](int64_t token) { route_token_backward(op, token, slopes); });
  return true;
}

bool mark_counted(Call& call, const MarkCounted& op) {
  if (call.dry()) return true;
  const int32_t* starts = op.sequence_starts.as<int32_t>();
  const int64_t seq = op.targets.cols();
  bool is_counted = false;
  for (int64_t i = op.targets.size() - 1; i >= 0; --i) {
    const bool is_last = (i + 1) % seq == 0 || (starts != nullptr && starts[i + 1] != starts[i]);
    is_counted = op.targets.as<int32_t>()[i] != kNoTarget || (is_counted && !is_last);
    op.counted.as<float>()[i] = is_counted ? 1 : 0;
  }
  return true;
}

bool tally_routes(Call& call, const TallyRoutes& op) {
  if (call.dry()) return true;
  const int64_t experts = op.pooled.size();
  std::vector<double> sums(2 * experts);
  for (int64_t token = 0; token < op.picks.rows(); ++token) {
    const double copies = op.counted.as<float>()[token];
    if (copies == 0) continue;
    for (const int32_t expert : row_of<int32_t>(op.picks, token)) sums[expert] += copies;
    int64_t next = experts;
    for (const float p : row_of<float>(op.probabilities, token)) sums[next++] += copies * p;
  }
  std::ranges::copy(sums, op.load.as<float>());
  add_to(op.pooled.as<float>(), op.load.as<float>(), experts);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kCpu,
      {variant("cpu", route, {"router_bias", "scales", "factor", "renormalise", "spread"}),
       variant("cpu", route_backward,
               {"router_bias", "scales", "factor", "renormalise", "dspread", "pooled", "counted",
                "weight", "scale_shares"}),
       variant("cpu", mark_counted, {"sequence_starts"}), variant("cpu", tally_routes)});
});

}  // namespace
}  // namespace kiln::cpu
