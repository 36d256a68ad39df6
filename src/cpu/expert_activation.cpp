#include "ops/expert_activation.h"
#include "cpu/activation.h"
#include "ops/expert_rows.h"

namespace kiln::cpu {
namespace {

/// A Glu's value, and its slopes by its two inputs.
struct Point {
  float y, dgate, dup;
};

template <bool IsGelu>
[[gnu::always_inline]] inline Point plain_point(float gate, float up) {
  return {activation<IsGelu>(gate) * up, activation_slope<IsGelu>(gate) * up,
          activation<IsGelu>(gate)};
}

[[gnu::always_inline]] inline Point limited_point(float gate, float up, float limit) {
  const float steep = Glu::kSlope * std::min(gate, limit);
  const float opening = activation<false>(steep) / Glu::kSlope;
  const float value = std::min(std::max(up, -limit), limit) + 1;
  return {opening * value, gate <= limit ? activation_slope<false>(steep) * value : 0,
          std::abs(up) <= limit ? opening : 0};
}

/// Calls body(column, its Point) for the row of the pick `source`, and returns the sum of the
/// results.
template <class Body>
float sum_over_row(const ExpertHidden& h, int64_t row, int32_t source, const Body& body) {
  const int64_t width = h.pre.cols() / 2;
  const float* pre = h.pre.as<float>() + 2 * row * width;
  std::vector<float> biased;
  if (h.bias) {
    biased.assign(pre, pre + 2 * width);
    add_to(biased.data(), h.bias.as<float>() + 2 * width * h.picks.as<int32_t>()[source],
           2 * width);
    pre = biased.data();
  }
  const auto sum_with = [&](const auto& point_at) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < width; ++i) sum += body(i, point_at(pre[i], pre[width + i]));
    return sum;
  };
  if (const float limit = h.glu.limit; limit > 0)
    return sum_with([limit](float gate, float up) { return limited_point(gate, up, limit); });
  return h.glu.gelu ? sum_with([](float gate, float up) { return plain_point<true>(gate, up); })
                    : sum_with([](float gate, float up) { return plain_point<false>(gate, up); });
}

void forward_row(const ExpertHidden& h, int64_t row, const Tensor& all) {
  float* y = all.as<float>() + row * all.cols();
  const int32_t source = h.sources.as<int32_t>()[row];
  if (source == kIdleRow) {
    std::fill_n(y, all.cols(), 0.0F);
    return;
  }
  const float gate = h.gates.as<float>()[source];
  sum_over_row(h, row, source, [=](int64_t i, Point point) { return y[i] = gate * point.y; });
}

void backward_row(const ExpertActivationBackward& op, int64_t row) {
  const int64_t width = op.dy.cols();
  const float* dy = op.dy.as<float>() + row * width;
  float* dpre = op.dpre.as<float>() + 2 * row * width;
  const int32_t source = op.hidden.sources.as<int32_t>()[row];
  if (op.y) forward_row(op.hidden, row, op.y);
  if (source == kIdleRow) {
    std::fill_n(dpre, 2 * width, 0.0F);
    return;
  }
  const float gate = op.hidden.gates.as<float>()[source];
  op.dgates.as<float>()[source] = sum_over_row(op.hidden, row, source, [=](int64_t i, Point point) {
    dpre[i] = gate * dy[i] * point.dgate;
    dpre[width + i] = gate * dy[i] * point.dup;
    return dy[i] * point.y;
  });
}

bool forward(Call& call, const ExpertActivation& op) {
  if (!call.dry())
    for_simd_pieces(op.y.rows(), 1,
                    [&](int64_t row, int64_t) { forward_row(op.hidden, row, op.y); });
  return true;
}

bool backward(Call& call, const ExpertActivationBackward& op) {
  if (!call.dry())
    for_simd_pieces(op.dy.rows(), 1, [&](int64_t row, int64_t) { backward_row(op, row); });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", forward, {"bias", "gelu", "limit"}),
                              variant("cpu", backward, {"bias", "gelu", "limit", "y"})});
});

}  // namespace
}  // namespace kiln::cpu
