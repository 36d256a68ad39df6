#pragma once

#include "ops/op.h"

namespace kiln {

/// The filters apply in this order. A token that ties with the last one kept is kept too.
struct Sampling {
  float temperature = 1;  ///< 0 takes the first of the likeliest tokens.
  int64_t top_k = 0;      ///< Keeps this many tokens; 0 keeps all.
  float top_p = 1;        ///< Keeps the fewest of those that have this share of their probability.
};

/// One row's settings, as four fp32 in a tensor.
struct RowSampling {
  float temperature, top_k, top_p;
  float min_p;  ///< Drops the tokens with less than this share of the likeliest one's probability.

  static RowSampling of(const Sampling& sampling, float min_p = 0) {
    // Ids are below 2²⁴, and a float holds any count up to there exactly.
    const int64_t top_k = sampling.top_k < 1 << 24 ? sampling.top_k : 0;
    return {sampling.temperature, static_cast<float>(top_k), sampling.top_p, min_p};
  }
};
inline constexpr int64_t kSamplingFloats = sizeof(RowSampling) / sizeof(float);

/// What `history` gets for logits that are not all finite.
inline constexpr int32_t kNotFiniteToken = -1;

/// Picks each row's next token from its first `vocab` fp32 logits, by its row of `settings`: the
/// first id whose cumulative probability exceeds the draw. `draws` (fp32 in [0, 1)) and `history`
/// are (R, N) rings, indexed by position mod N. The token goes to `history`, and to `tokens` as an
/// id that the model has. The position grows by 1.
struct Sample {
  static constexpr std::string_view kName = "sample";
  Tensor logits, settings, draws, positions, tokens, history;
  int64_t vocab = 0;

  auto fields() {
    return std::array{in("logits", logits),   in("settings", settings),
                      in("draws", draws),     out("positions", positions, true),
                      out("tokens", tokens),  patched("history", history),
                      setting("vocab", vocab)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
