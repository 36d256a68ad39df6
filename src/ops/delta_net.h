// The ops of Gated DeltaNet (Yang, Kautz and Hatamizadeh). Each reads its part of x, the layer's
// projection (B, T, width), and each backward op fills that part of dx. Their parameters are fp32,
// and `sequence_starts` is as for Attention.
#pragma once

#include <cmath>
#include "ops/delta_shape.h"
#include "ops/op.h"

namespace kiln {

/// What L2 normalisation adds to the sum of squares.
inline constexpr float kL2Epsilon = 1e-6F;

/// y (B, T, qkv width) = silu of a causal convolution over each of x's first columns, where tap j
/// of `weight` (qkv width, 4) meets the token 3 − j places back, unless that is in another
/// sequence. Each head of queries and keys is then divided by √(Σ y² + 10⁻⁶), and the queries by
/// √key_size.
struct DeltaConv {
  static constexpr std::string_view kName = "delta_conv";
  Tensor x{}, weight{}, sequence_starts{}, y{};
  DeltaShape shape{};

  auto fields() {
    return std::array{in("x", x), in("weight", weight),
                      optional(in("sequence_starts", sequence_starts)), out("y", y), nested(shape)};
  }
  static double flops() { return 0; }
};

struct DeltaConvBackward {
  static constexpr std::string_view kName = "delta_conv_backward";
  Tensor dy{}, x{}, weight{}, sequence_starts{}, dx{}, dweight{};
  DeltaShape shape{};
  bool accumulate = false;

  auto fields() {
    return std::array{in("dy", dy),         in("x", x),
                      in("weight", weight), optional(in("sequence_starts", sequence_starts)),
                      patched("dx", dx),    out("dweight", dweight, accumulate),
                      nested(shape),        setting("accumulate", accumulate)};
  }
  static double flops() { return 0; }
};

/// The gates of one value head at one token.
struct DeltaGates {
  KILN_HOST_DEVICE DeltaGates(float b, float a, float a_log, float dt_bias)
      : beta(1 / (1 + expf(-b))) {
    const float step = a + dt_bias;
    const float rate = -expf(a_log);
    g = rate * (fmaxf(step, 0) + log1pf(expf(-fabsf(step))));
    dg_da = rate / (1 + expf(-step));
  }

  float beta;
  float g;  ///< The logarithm of the decay. It is also its own derivative by a_log.
  float dg_da;
};

/// The gated delta rule. Each value head has a state S (key_size, value_size), which starts each
/// sequence at 0. At each token, S ← e^g · S, then S ← S + β · k · (v − Sᵀk)ᵀ, and y = Sᵀq.
/// Here β = σ(b) and g = −e^a_log · softplus(a + dt_bias), with a and b from x.
struct DeltaRule {
  static constexpr std::string_view kName = "delta_rule";
  Tensor qkv{}, x{}, a_log{}, dt_bias{}, sequence_starts{}, y{};
  DeltaShape shape{};

  auto fields() {
    return std::array{in("qkv", qkv),
                      in("x", x),
                      in("a_log", a_log),
                      in("dt_bias", dt_bias),
                      optional(in("sequence_starts", sequence_starts)),
                      out("y", y),
                      nested(shape)};
  }
  /// The state is read twice and written once.
  [[nodiscard]] double flops() const { return 3 * matmul_flops(y.size(), shape.key_size); }
  /// In chunks, the state, the errors, the inverse, the updates and the scores are rounded.
  static int roundings(std::string_view /*output*/, std::string_view variant = {}) {
    return variant == "recurrent" ? 0 : 5;
  }
};

/// It needs nothing from the forward pass, whose states it forms again. Of dx, it fills a and b.
struct DeltaRuleBackward {
  static constexpr std::string_view kName = "delta_rule_backward";
  Tensor dy{}, qkv{}, x{}, a_log{}, dt_bias{}, sequence_starts{}, dqkv{}, dx{}, da_log{},
      ddt_bias{};
  DeltaShape shape{};
  bool accumulate = false;

  auto fields() {
    return std::array{in("dy", dy),
                      in("qkv", qkv),
                      in("x", x),
                      in("a_log", a_log),
                      in("dt_bias", dt_bias),
                      optional(in("sequence_starts", sequence_starts)),
                      out("dqkv", dqkv),
                      patched("dx", dx),
                      out("da_log", da_log, accumulate),
                      out("ddt_bias", ddt_bias, accumulate),
                      nested(shape),
                      setting("accumulate", accumulate)};
  }
  [[nodiscard]] double flops() const { return 6 * matmul_flops(dy.size(), shape.key_size); }
  /// The way back rounds as often as the way there, and each value head's share of a key's
  /// gradient is rounded too.
  static int roundings(std::string_view output, std::string_view variant = {}) {
    return 2 * DeltaRule::roundings(output, variant) + 1;
  }
};

/// y = rms(mixed) · weight · silu(z) for each value head, with z from x. `weight` is (value_size).
struct GatedNorm {
  static constexpr std::string_view kName = "gated_norm";
  Tensor mixed{}, x{}, weight{}, y{};
  DeltaShape shape{};
  float epsilon = 0;

  auto fields() {
    return std::array{in("mixed", mixed), in("x", x),    in("weight", weight),
                      out("y", y),        nested(shape), setting("epsilon", epsilon)};
  }
  static double flops() { return 0; }
};

/// Of dx, it fills z.
struct GatedNormBackward {
  static constexpr std::string_view kName = "gated_norm_backward";
  Tensor dy{}, mixed{}, x{}, weight{}, dmixed{}, dx{}, dweight{};
  DeltaShape shape{};
  float epsilon = 0;
  bool accumulate = false;

  auto fields() {
    return std::array{in("dy", dy),
                      in("mixed", mixed),
                      in("x", x),
                      in("weight", weight),
                      out("dmixed", dmixed),
                      patched("dx", dx),
                      out("dweight", dweight, accumulate),
                      nested(shape),
                      setting("epsilon", epsilon),
                      setting("accumulate", accumulate)};
  }
  static double flops() { return 0; }
};

/// DeltaConv, DeltaRule and GatedNorm for generation, on R tokens of any sequences. A sequence's
/// tokens follow each other in x (R, 1, ·), and go on from its slot in `states`, or from nothing at
/// position 0. `states` is (slots, value_heads, state_floats) in fp32: a head has Sᵀ, and then its
/// queries, keys and values before the convolution at each of the last three tokens.
///
/// All but x is read while earlier ops still run, so none of those may write it.
struct DeltaStep {
  static constexpr std::string_view kName = "delta_step";
  Tensor x{}, conv_weight{}, a_log{}, dt_bias{}, norm_weight{}, positions{}, slots{}, states{}, y{};
  DeltaShape shape{};
  float epsilon = 0;

  auto fields() {
    return std::array{in("x", x),
                      in("conv_weight", conv_weight),
                      in("a_log", a_log),
                      in("dt_bias", dt_bias),
                      in("norm_weight", norm_weight),
                      in("positions", positions),
                      in("slots", slots),
                      patched("states", states),
                      out("y", y),
                      nested(shape),
                      setting("epsilon", epsilon)};
  }
  static double flops() { return 0; }
};

/// Whether a row of a DeltaStep has the token after that of the row before it.
KILN_HOST_DEVICE inline bool follows_row_before(const int32_t* slots, const int32_t* positions,
                                                int64_t row) {
  return row > 0 && slots[row] == slots[row - 1] && positions[row] == positions[row - 1] + 1;
}

}  // namespace kiln
