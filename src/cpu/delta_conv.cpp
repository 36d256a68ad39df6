#include <algorithm>
#include <vector>
#include "cpu/delta_head.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

constexpr int kTaps = DeltaShape::kTaps;

/// How many tokens before this one lie in its sequence and under the convolution.
template <class TypedOp>
int64_t reach_of(const TypedOp& op, int64_t token) {
  return std::min<int64_t>(token % op.x.shape()[1] - start_of(op.sequence_starts, token),
                           kTaps - 1);
}

/// The convolution at one token, before SiLU.
template <class TypedOp>
void convolve(const TypedOp& op, int64_t token, float* sums) {
  const int64_t channels = op.shape.qkv_width();
  const auto* weight = op.weight.template as<float>();
  std::fill_n(sums, channels, 0.0F);
  for (int64_t back = reach_of(op, token); back >= 0; --back) {
    const float* x = op.x.template as<float>() + (token - back) * op.x.cols();
    for (int64_t c = 0; c < channels; ++c) sums[c] += weight[c * kTaps + kTaps - 1 - back] * x[c];
  }
}

bool delta_conv(Call& call, const DeltaConv& op) {
  if (call.dry()) return true;
  const DeltaShape& s = op.shape;
  for_simd_pieces(op.y.rows(), 1, [&](int64_t token, int64_t) {
    float* y = op.y.as<float>() + token * s.qkv_width();
    convolve(op, token, y);
    std::transform(y, y + s.qkv_width(), y, [](float sum) { return activation<false>(sum); });
    for (int64_t head = 0; head < 2 * s.key_heads; ++head)
      l2_normalise(y + head * s.key_size, s.key_size, head < s.key_heads);
  });
  return true;
}

/// The gradient of `convolve`'s result.
void sums_grad(const DeltaConvBackward& op, int64_t token, float* dsums) {
  const DeltaShape& s = op.shape;
  const float* dy = op.dy.as<float>() + token * s.qkv_width();
  convolve(op, token, dsums);
  std::vector<float> unit(s.key_size);
  for (int64_t first = 0; first < 2 * s.key_width(); first += s.key_size) {
    for (int64_t i = 0; i < s.key_size; ++i) unit[i] = activation<false>(dsums[first + i]);
    float factor = l2_normalise(unit.data(), s.key_size, false);
    if (first < s.key_width()) factor /= std::sqrt(static_cast<float>(s.key_size));
    const float along = dot(unit.data(), dy + first, s.key_size);
    for (int64_t i = 0; i < s.key_size; ++i)
      dsums[first + i] =
          factor * (dy[first + i] - along * unit[i]) * activation_slope<false>(dsums[first + i]);
  }
  for (int64_t c = 2 * s.key_width(); c < s.qkv_width(); ++c)
    dsums[c] = dy[c] * activation_slope<false>(dsums[c]);
}

/// Spreads `dsums` back over the tokens and the taps, for some of the channels.
void spread(const DeltaConvBackward& op, const float* dsums, Span channels) {
  const int64_t width = op.x.cols();
  const auto* weight = op.weight.as<float>();
  auto* dweight = op.dweight.as<float>();
  if (dweight != nullptr && !op.accumulate)
    std::fill_n(dweight + channels.first * kTaps, channels.count * kTaps, 0.0F);
  for (int64_t token = 0; token < op.dy.rows(); ++token, dsums += op.dy.cols()) {
    std::fill_n(op.dx.as<float>() + token * width + channels.first, channels.count, 0.0F);
    for (int64_t back = reach_of(op, token); back >= 0; --back) {
      const float* x = op.x.as<float>() + (token - back) * width;
      float* dx = op.dx.as<float>() + (token - back) * width;
      for (int64_t c = channels.first; c < channels.end(); ++c) {
        const int64_t tap = c * kTaps + kTaps - 1 - back;
        dx[c] += weight[tap] * dsums[c];
        if (dweight != nullptr) dweight[tap] += x[c] * dsums[c];
      }
    }
  }
}

bool delta_conv_backward(Call& call, const DeltaConvBackward& op) {
  auto* dsums = call.scratch(op.dy.shape()).as<float>();
  if (call.dry()) return true;
  for_simd_pieces(op.dy.rows(), 1, [&](int64_t token, int64_t) {
    sums_grad(op, token, dsums + token * op.dy.cols());
  });
  for_simd_pieces(op.dy.cols(), kColumnPiece,
                  [&](int64_t first, int64_t count) { spread(op, dsums, {first, count}); });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", delta_conv, {"heads", "head_size", "sequence_starts"}),
                  variant("cpu", delta_conv_backward,
                          {"heads", "head_size", "sequence_starts", "no dweight", "accumulate"})});
});

}  // namespace
}  // namespace kiln::cpu
