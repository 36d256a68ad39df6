#include "cpu/layernorm.h"

#include <cmath>

#include "cpu/bias_grad.h"
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

void normalise_row(const LayerNorm& op, int64_t row) {
  const int64_t c = op.x.cols();
  const float* x = op.x.as<float>() + row * c;
  if (op.branch) {
    const float* branch = op.branch.as<float>() + row * c;
    float* sum = op.sum.as<float>() + row * c;
#pragma omp simd
    for (int64_t i = 0; i < c; ++i) sum[i] = x[i] + branch[i];
    x = sum;
  }
  float mean = 0;
#pragma omp simd reduction(+ : mean)
  for (int64_t i = 0; i < c; ++i) mean += x[i];
  mean = op.rms ? 0 : mean / static_cast<float>(c);
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < c; ++i) squares += (x[i] - mean) * (x[i] - mean);
  const float rstd = 1 / std::sqrt(squares / static_cast<float>(c) + op.epsilon);

  const auto* weight = op.weight.as<float>();
  const auto* bias = op.bias.as<float>();
  float* y = op.y.as<float>() + row * c;
  if (bias != nullptr) {
#pragma omp simd
    for (int64_t i = 0; i < c; ++i) y[i] = (x[i] - mean) * rstd * weight[i] + bias[i];
  } else {
#pragma omp simd
    for (int64_t i = 0; i < c; ++i) y[i] = (x[i] - mean) * rstd * weight[i];
  }
  if (op.mean) op.mean.as<float>()[row] = mean;
  if (op.rstd) op.rstd.as<float>()[row] = rstd;
}

/// With g = dy · weight and x̂ the normalised input: dx = rstd · (g − mean(g) − x̂ · mean(g · x̂)).
/// RMSNorm subtracts no mean, so it has no term mean(g).
void input_grad_row(const LayerNormBackward& op, int64_t row) {
  const int64_t c = op.x.cols();
  const float* x = op.x.as<float>() + row * c;
  const float* dy = op.dy.as<float>() + row * c;
  const auto* weight = op.weight.as<float>();
  const float mean = op.rms ? 0 : op.mean.as<float>()[row];
  const float rstd = op.rstd.as<float>()[row];
  float g_mean = 0;
  float gx_mean = 0;
#pragma omp simd reduction(+ : g_mean, gx_mean)
  for (int64_t i = 0; i < c; ++i) {
    g_mean += dy[i] * weight[i];
    gx_mean += dy[i] * weight[i] * (x[i] - mean) * rstd;
  }
  g_mean = op.rms ? 0 : g_mean / static_cast<float>(c);
  gx_mean /= static_cast<float>(c);
  float* dx = op.dx.as<float>() + row * c;
#pragma omp simd
  for (int64_t i = 0; i < c; ++i) {
    dx[i] = rstd * (dy[i] * weight[i] - g_mean - (x[i] - mean) * rstd * gx_mean);
  }
  if (op.dskip) add_to(dx, op.dskip.as<float>() + row * c, c);
}

void weight_grad_columns(const LayerNormBackward& op, int64_t first, int64_t count) {
  const int64_t rows = op.x.rows();
  const int64_t c = op.x.cols();
  const float* x = op.x.as<float>() + first;
  const float* dy = op.dy.as<float>() + first;
  const auto* means = op.mean.as<float>();
  const auto* rstd = op.rstd.as<float>();
  float* dweight = op.dweight.as<float>() + first;
  if (!op.accumulate) std::fill_n(dweight, count, 0.0F);
  for (int64_t row = 0; row < rows; ++row) {
    const float mean = op.rms ? 0 : means[row];
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      dweight[i] += dy[row * c + i] * (x[row * c + i] - mean) * rstd[row];
    }
  }
}

bool layernorm(Call& call, const LayerNorm& op) {
  if (!call.dry()) apply_layernorm(op);
  return true;
}

bool layernorm_backward(Call& call, const LayerNormBackward& op) {
  if (call.dry()) return true;
  for_simd_pieces(op.x.rows(), 1, [&](int64_t row, int64_t) { input_grad_row(op, row); });
  for_simd_pieces(op.dweight.size(), kColumnPiece,
                  [&](int64_t first, int64_t count) { weight_grad_columns(op, first, count); });
  sum_columns({op.dy, op.dbias, op.accumulate});
  sum_columns({op.dx, op.dx_bias, op.accumulate});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", layernorm, {"branch", "bias", "sum", "mean", "epsilon", "rms"}),
                  variant("cpu", layernorm_backward,
                          {"dskip", "mean", "dweight", "dbias", "dx_bias", "rms", "accumulate"})});
});

}  // namespace

void apply_layernorm(const LayerNorm& op) {
  for_simd_pieces(op.x.rows(), 1, [&](int64_t row, int64_t) { normalise_row(op, row); });
}

}  // namespace kiln::cpu
