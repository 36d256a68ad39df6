#pragma once

#include "ops/expert_activation.h"
#include "ops/routing.h"

namespace kiln {

/// All of a mixture of experts after its router's matmul, for a few tokens: y = addend + Σ gate ·
/// (glu(x · upᵀ + up_bias) · downᵀ + down_bias) over so many `picks`. With a `norm_weight`, x goes
/// through an RMSNorm first. Only the picked experts' weights are read.
struct DecodeExperts {
  static constexpr std::string_view kName = "decode_experts";
  Tensor x{}, norm_weight{}, logits{}, up{}, up_bias{}, down{}, down_bias{}, addend{}, y{};
  RoutingRule rule{};
  Glu glu{};
  int64_t picks = 1;
  float epsilon = 0;

  auto fields() {
    return std::array{in("x", x),
                      optional(in("norm_weight", norm_weight)),
                      in("logits", logits),
                      in("up", up),
                      optional(in("up_bias", up_bias)),
                      in("down", down),
                      optional(in("down_bias", down_bias)),
                      optional(in("addend", addend)),
                      out("y", y),
                      nested(rule),
                      nested(glu),
                      setting("picks", true),
                      setting("epsilon", epsilon)};
  }
  [[nodiscard]] double flops() const { return matmul_flops(picks * x.size(), 3 * down.cols()); }
  /// The two factors of the hidden layer each have the norm's rounding and their own. Then come
  /// that layer's, and each expert's output's.
  static int roundings(std::string_view /*output*/) { return 6; }
};

}  // namespace kiln
