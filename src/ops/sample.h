#pragma once

#include "ops/op.h"

namespace kiln {

/// The filters apply in this order. A token that ties with the last one kept is kept too.
struct Sampling {
  float temperature = 1;  ///< 0 takes the first of the likeliest tokens.
  int64_t top_k = 0;      ///< Keeps this many tokens; 0 keeps all.
  float top_p = 1;        ///< Keeps the fewest of those that have this share of their probability.

  [[nodiscard]] auto fields() const {
    return std::array{setting("temperature", temperature != 1), setting("top_k", top_k),
                      setting("top_p", top_p != 1)};
  }
};

/// Picks each row's next token from its first `vocab` fp32 logits: the first id whose cumulative
/// probability exceeds the draw. `draws` (fp32 in [0, 1)) and `history` are (R, N) rings, indexed
/// by position mod N. The token goes to `tokens` and `history`, and the position grows by 1.
struct Sample {
  static constexpr std::string_view kName = "sample";
  Tensor logits, draws, positions, tokens, history;
  int64_t vocab = 0;
  Sampling sampling{};

  auto fields() {
    return std::array{
        in("logits", logits),  in("draws", draws),          out("positions", positions, true),
        out("tokens", tokens), patched("history", history), setting("vocab", vocab),
        nested(sampling)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
