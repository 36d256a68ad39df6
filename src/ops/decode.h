#pragma once

// These ops decode one token for each of R rows. `positions` (R) says where each row's token
// stands, and a layer's `cache` (R, capacity, 2 · kv width) holds the keys and then the values of
// the tokens before.

#include <cmath>

#include "ops/attention_shape.h"
#include "ops/block_diagonal.h"
#include "ops/dequantize.h"
#include "ops/op.h"

namespace kiln {

/// With so few rows, a matmul runs the norms before it, and only streams its weights.
inline constexpr int64_t kMostDecodedRows = 8;

/// A linear layer with the norm before it, if it has one, and the GELU or SwiGLU after it.
struct DecodeLayer {
  Tensor norm_weight{}, norm_bias{}, weight{}, bias{};
  float epsilon = 0;
  bool rms = false;
  bool gelu = false;
  bool gated = false;  ///< SwiGLU, or with `gelu` GeGLU, leaves half as many outputs.

  auto fields() {
    return std::array{optional(in("norm_weight", norm_weight)),
                      optional(in("norm_bias", norm_bias)),
                      in("weight", weight),
                      optional(in("bias", bias)),
                      setting("epsilon", epsilon),
                      setting("rms", rms),
                      setting("gelu", gelu),
                      setting("gated", gated)};
  }
};

/// An RMSNorm on a branch, as in NormAdd.
struct BranchNorm {
  Tensor weight{}, multiplier{};
  float epsilon = 0;

  explicit operator bool() const { return static_cast<bool>(weight); }
  auto fields() {
    return std::array{optional(in("branch_weight", weight)), optional(in("multiplier", multiplier)),
                      setting("epsilon", epsilon)};
  }
};

/// LoRA's term, scale · (x · aᵀ) · Bᵀ. B is `b`, or with `places` what BlockDiagonal makes of it.
/// With `adapters`, each row keeps only its own columns of x · aᵀ, as in KeepOwnColumns.
struct DecodeAdapter {
  Tensor a{}, b{};
  BlockRows places{};
  float scale = 1;
  Tensor adapters{}, owners{};

  explicit operator bool() const { return static_cast<bool>(a); }
  auto fields() {
    return std::array{in("lora_a", a),           in("lora_b", b),
                      setting("places", places), setting("scale", scale != 1),
                      in("adapters", adapters),  in("owners", owners)};
  }
};

/// y = layer(x). With a norm, `branch` and `sum` are as for LayerNorm. With a `branch_norm` they
/// are NormAdd's x and y, and the layer needs no norm. With no bias, y may be fp32. A layer with
/// GELU and no gates may have y multiplied by the columns of `factors` from `first_factor` on. The
/// parameters are read while earlier ops still run, so none of those may write them.
struct DecodeMatmul {
  static constexpr std::string_view kName = "decode_matmul";
  Tensor x{}, branch{}, sum{}, y{};
  DecodeLayer layer{};
  BranchNorm branch_norm{};
  Tensor factors{};
  int64_t first_factor = 0;
  QuantizedWeights quantized{};  ///< In the place of the layer's weight.
  DecodeAdapter adapter{};       ///< Its term is added before the activation.

  auto fields() {
    return std::array{in("x", x),
                      optional(in("branch", branch)),
                      optional(out("sum", sum)),
                      out("y", y),
                      nested(layer),
                      nested(branch_norm),
                      optional(in("factors", factors)),
                      setting("first_factor", first_factor),
                      optional(nested(quantized)),
                      optional(nested(adapter))};
  }
  /// The weight's rows.
  [[nodiscard]] int64_t outputs() const { return y.cols() * (layer.gated ? 2 : 1); }
  /// The same product, with no norms before it and no activation after it.
  [[nodiscard]] DecodeMatmul linear_part(const Tensor& input, const Tensor& output) const {
    return {.x = input,
            .y = output,
            .layer = {.weight = layer.weight, .bias = layer.bias},
            .quantized = quantized,
            .adapter = adapter};
  }
  [[nodiscard]] double flops() const { return matmul_flops(x.size(), outputs()); }
  [[nodiscard]] int roundings(std::string_view output) const {
    if (output != "y") return 0;
    // An adapter rounds x · aᵀ, and one of the two terms before their sum.
    const int of_input =
        (branch ? 1 : 0) + (layer.norm_weight ? 1 : 0) + (quantized ? 1 : 0) + (adapter ? 2 : 0);
    // SwiGLU multiplies two outputs, each with its own errors.
    return layer.gated ? 2 * (of_input + 1) : of_input + (layer.gelu ? 1 : 0);
  }
};

/// Copies the keys and values of qkv (R, T, ·), which are its last columns, to the cache's first T
/// places. A qkv of one row serves all of the cache's.
struct FillCache {
  static constexpr std::string_view kName = "fill_cache";
  Tensor qkv, cache;

  auto fields() { return std::array{in("qkv", qkv), patched("cache", cache)}; }
  static double flops() { return 0; }
};

/// Adds the key and value of qkv (R, 1, ·) to the cache, and attends to all up to there. The
/// positions and the cache are read early, like DecodeMatmul's parameters.
struct DecodeAttention {
  static constexpr std::string_view kName = "decode_attention";
  Tensor qkv, positions, cache, y;
  AttentionShape shape{};
  Tensor sinks{};  ///< As in sinks.h.

  auto fields() {
    return std::array{in("qkv", qkv),          in("positions", positions),
                      patched("cache", cache), out("y", y),
                      nested(shape),           optional(in("sinks", sinks))};
  }
  static double flops() { return 0; }
};

/// A layer, and the attention that follows it if there is a cache.
struct DecodeStage {
  DecodeLayer layer{};
  Tensor cache{};
  AttentionShape shape{};

  auto fields() {
    return std::array{nested(layer), optional(patched("cache", cache)), nested(shape)};
  }
};

/// A chain of stages from the embedding x (R, 1, C) to the fp32 logits, for a kernel that runs them
/// all. x starts the residual stream. A stage with a norm adds the output of the stage before it to
/// the stream, and takes the sum. A stage without one takes that output itself. With
/// `page_tables`, the caches hold pages, as for PagedDecodeAttention.
struct DecodeModel {
  static constexpr std::string_view kName = "decode_model";
  Tensor x{}, positions{}, logits{};
  std::vector<DecodeStage> stages{};
  Tensor page_tables{};

  auto fields() {
    return std::array{in("x", x), in("positions", positions), out("logits", logits), nested(stages),
                      optional(in("page_tables", page_tables))};
  }
  [[nodiscard]] double flops() const {
    double total = 0;
    for (const DecodeStage& stage : stages)
      total += matmul_flops(x.rows(), stage.layer.weight.size());
    return total;
  }
  /// A block's four stages round ten times. So many roundings add up as a random walk.
  [[nodiscard]] int roundings(std::string_view /*output*/) const {
    return static_cast<int>(std::ceil(std::sqrt(10 * (stages.size() / 4) + 1)));
  }
};

/// The stages that do the same as `ops`, or none if these are not such a chain.
[[nodiscard]] std::vector<DecodeStage> stages_of(const std::vector<Op>& ops);

}  // namespace kiln
