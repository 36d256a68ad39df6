// FP8 by conversion, which gives the ops their meaning and no speed. Where the lab has widened an
// operand to fp32, it is not rounded.

#include "ops/fp8.h"
#include "core/host_tensor.h"
#include "cpu/blas.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

const Fp8Scale& scale_in(const Tensor& tensor) {
  return *static_cast<const Fp8Scale*>(tensor.data());
}

bool fp8_cast(Call& call, const Fp8Cast& op) {
  const Tensor scaled = call.scratch(op.x.shape());
  if (call.dry()) return true;
  const Fp8Tensor& cast = op.cast;
  const float factor = scale_in(cast.scale).factor;
  const auto* x = op.x.as<float>();
  auto* values = scaled.as<float>();
  const int64_t count = scaled.size();
  float amax = *cast.amax.as<float>();
#pragma omp parallel for simd reduction(max : amax) if (parallel : count > 65536)
  for (int64_t i = 0; i < count; ++i) {
    amax = std::max(amax, std::abs(x[i]));
    values[i] = x[i] * factor;
  }
  *cast.amax.as<float>() = amax;
  if (cast.rows) convert_on_host(scaled, cast.rows);
  if (!cast.columns) return true;
  const int64_t rows = op.x.rows();
  const int64_t cols = op.x.cols();
#pragma omp parallel for if (rows * cols > 65536)
  for (int64_t c = 0; c < cols; ++c) {
    for (int64_t r = 0; r < rows; ++r)
      values[c * rows + (cast.interleaved ? interleaved_place(r, rows) : r)] =
          x[r * cols + c] * factor;
  }
  convert_on_host(scaled, cast.columns);
  return true;
}

bool fp8_matmul(Call& call, const Fp8Matmul& op) {
  Gemm gemm = gemm_of(op);
  gemm.a = call.scratch(gemm.a.shape());
  gemm.b = call.scratch(gemm.b.shape());
  if (call.dry()) return true;
  convert_on_host(op.product.a, gemm.a);
  convert_on_host(op.product.b, gemm.b);
  gemm.factor = scale_in(gemm.a_scale).inverse * scale_in(gemm.b_scale).inverse;
  multiply(gemm);
  return true;
}

bool rescale(Call& call, const Fp8Rescale& op) {
  const ScaleRule rule = ScaleRule::of(op);
  for (int64_t index = 0; index < rule.count && !call.dry(); ++index) rule.apply(index);
  return true;
}

bool dither(Call& call, const Fp8Dither& op) {
  const float multiplier = Fp8Dither::multiplier(op.clock);
  for (int64_t index = 0; index < op.scales.rows() && !call.dry(); ++index) {
    static_cast<Fp8Scale*>(op.result.data())[index] =
        Fp8Dither::times(scale_in(op.scales.slice(index, 1)), multiplier);
  }
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", fp8_cast, {"no rows", "no columns", "in order"}),
                  variant("cpu", fp8_matmul, {"bias", "accumulate"}),
                  variant("cpu", rescale, {"keep"}), variant("cpu", dither, {"clock"})});
});

}  // namespace
}  // namespace kiln::cpu
