#pragma once

#include "ops/fp8.h"

namespace kiln {

/// sum = x + branch; y = (sum − mean) · rstd · weight + bias, from `sum` as it is stored, where
/// rstd = 1 / √(variance + epsilon). `branch` and `sum` are optional together. `weight` and `bias`
/// are fp32, and so are `mean` and `rstd`, one for each row.
///
/// With `rms` it is RMSNorm: the mean is taken as 0, and there is neither `mean` nor `bias`.
struct LayerNorm {
  static constexpr std::string_view kName = "layernorm";
  Tensor x{}, branch{}, weight{}, bias{}, sum{}, y{}, mean{}, rstd{};
  float epsilon = 0;
  bool rms = false;

  auto fields() {
    return std::array{in("x", x),
                      optional(in("branch", branch)),
                      in("weight", weight),
                      optional(in("bias", bias)),
                      optional(out("sum", sum)),
                      out("y", y),
                      optional(out("mean", mean)),
                      out("rstd", rstd),
                      setting("epsilon", epsilon),
                      setting("rms", rms)};
  }
  static double flops() { return 0; }
  /// The sum is rounded before it is normalised.
  [[nodiscard]] int roundings(std::string_view output) const {
    return branch && output != "sum" ? 1 : 0;
  }
};

/// dx = dskip + the norm's gradient at its input x. dx_bias is Σ_rows dx, which is the bias
/// gradient of the linear layer whose output was added to x.
struct LayerNormBackward {
  static constexpr std::string_view kName = "layernorm_backward";
  Tensor dy{}, dskip{}, x{}, mean{}, rstd{}, weight{}, dx{}, dweight{}, dbias{}, dx_bias{};
  bool rms = false;
  bool accumulate = false;

  auto fields() {
    return std::array{in("dy", dy),
                      optional(in("dskip", dskip)),
                      in("x", x),
                      optional(in("mean", mean)),
                      in("rstd", rstd),
                      in("weight", weight),
                      out("dx", dx),
                      optional(out("dweight", dweight, accumulate)),
                      optional(out("dbias", dbias, accumulate)),
                      optional(out("dx_bias", dx_bias, accumulate)),
                      setting("rms", rms),
                      setting("accumulate", accumulate)};
  }
  static double flops() { return 0; }
  static int roundings(std::string_view output) { return output == "dx_bias" ? 1 : 0; }
};

/// The cast takes the place of y.
struct Fp8LayerNorm {
  static constexpr std::string_view kName = "fp8_layernorm";
  LayerNorm plain;
  Fp8Tensor cast;

  auto fields() { return std::array{nested(plain), nested(cast)}; }
  static double flops() { return 0; }
  [[nodiscard]] int roundings(std::string_view output) const {
    return plain.roundings(output) + (Fp8Tensor::has(output) ? 1 : 0);
  }
};

/// The cast is of dx, which is stored too, for the residual stream.
struct Fp8LayerNormBackward {
  static constexpr std::string_view kName = "fp8_layernorm_backward";
  LayerNormBackward plain;
  Fp8Tensor cast;

  auto fields() { return std::array{nested(plain), nested(cast)}; }
  static double flops() { return 0; }
  static int roundings(std::string_view output) {
    return Fp8Tensor::has(output) ? 1 : LayerNormBackward::roundings(output);
  }
};

}  // namespace kiln
