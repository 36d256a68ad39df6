#include <array>

#include "cpu/gelu.h"
#include "cpu/simd.h"
#include "ops/decode.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

/// Past this, BLAS repays the cost of packing the weights.
constexpr int64_t kMostRows = 8;
constexpr int64_t kOutputsAtOnce = 4;

/// Four rows of weights at once keep more of memory's reads in flight than one does.
KILN_SIMD std::array<float, kOutputsAtOnce> four_dots(const float* x, const float* weight,
                                                      int64_t count) {
  float a = 0;
  float b = 0;
  float c = 0;
  float d = 0;
#pragma omp simd reduction(+ : a, b, c, d)
  for (int64_t i = 0; i < count; ++i) {
    a += x[i] * weight[i];
    b += x[i] * weight[count + i];
    c += x[i] * weight[2 * count + i];
    d += x[i] * weight[3 * count + i];
  }
  return {a, b, c, d};
}

bool decode_matmul(Call& call, const DecodeMatmul& op) {
  const int64_t rows = op.x.rows();
  const int64_t inputs = op.x.cols();
  const int64_t outputs = op.y.cols();
  if (rows > kMostRows || outputs % kOutputsAtOnce != 0) return false;
  if (call.dry()) return true;
  const auto* x = op.x.as<float>();
  const auto* weight = op.layer.weight.as<float>();
  const auto* bias = op.layer.bias.as<float>();
  auto* y = op.y.as<float>();
  for_pieces(outputs, kOutputsAtOnce, [&](int64_t first, int64_t) {
    for (int64_t row = 0; row < rows; ++row) {
      int64_t output = first;
      for (const float sum : four_dots(x + row * inputs, weight + first * inputs, inputs)) {
        y[row * outputs + output] = sum + (bias != nullptr ? bias[output] : 0);
        ++output;
      }
    }
  });
  if (op.layer.gelu) apply_gelu({op.y, op.y});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", decode_matmul, {"bias", "gelu"})});
});

}  // namespace
}  // namespace kiln::cpu
