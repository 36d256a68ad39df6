#pragma once

#include "ops/op.h"

namespace kiln {

/// y[b,t] = wte[tokens[b,t]] + wpe[positions[b,t]]. Without `positions`, the position is t. A model
/// with rotary positions has no wpe.
struct Embedding {
  static constexpr std::string_view kName = "encoder";
  Tensor tokens, wte, wpe, y;
  Tensor positions{};

  auto fields() {
    return std::array{in("tokens", tokens), in("wte", wte), in("wpe", wpe), out("y", y),
                      optional(in("positions", positions))};
  }
  static double flops() { return 0; }
};

/// sorted (2, N) gets the tokens in ascending order, and then where each stood. Ties keep their
/// order. All tokens are below `vocab`.
struct SortTokens {
  static constexpr std::string_view kName = "sort_tokens";
  Tensor tokens, sorted;
  int64_t vocab = 0;

  auto fields() {
    return std::array{in("tokens", tokens), out("sorted", sorted), setting("vocab", vocab)};
  }
  static double flops() { return 0; }
};

/// dwte[tokens[b,t]] += dy[b,t], whatever `accumulate` says, since only some of its rows are
/// touched. dwpe[t] = Σ_b dy[b,t], and 0 from T on. Either gradient may be left out.
struct EmbeddingBackward {
  static constexpr std::string_view kName = "encoder_backward";
  Tensor tokens, sorted, dy, dwte, dwpe;
  bool accumulate = false;

  auto fields() {
    return std::array{
        in("tokens", tokens),    in("sorted", sorted),          in("dy", dy),
        out("dwte", dwte, true), out("dwpe", dwpe, accumulate), setting("accumulate", accumulate)};
  }
  static double flops() { return 0; }
  /// A token whose rows span several blocks of threads is stored once before the last are added.
  static int roundings(std::string_view output) { return output == "dwte" ? 1 : 0; }
};

}  // namespace kiln
