// For a batch in which each row has its own adapter, whose number is in `adapters` (R, int32).
#pragma once

#include "ops/op.h"

namespace kiln {

/// Zeroes each element of x (R, C) whose column's owner is not its row's adapter. With the A of all
/// adapters in one matrix and their B in another, this between two matmuls serves a whole batch.
struct KeepOwnColumns {
  static constexpr std::string_view kName = "keep_own_columns";
  Tensor adapters, owners, x;

  auto fields() {
    return std::array{in("adapters", adapters), in("owners", owners), out("x", x, true)};
  }
  static double flops() { return 0; }
};

/// K rows of the embedding or the head that adapters have trained. Row k is that of the token
/// `ids[k]` under the adapter `owners[k]`, and no two rows have both the same.
struct OwnedTokens {
  Tensor ids{}, owners{};

  explicit operator bool() const { return static_cast<bool>(ids); }
  auto fields() { return std::array{in("ids", ids), in("owners", owners)}; }
};

/// A row of the embeddings x whose adapter has trained its token becomes that one of `rows` (K, C).
struct PlaceOwnEmbeddings {
  static constexpr std::string_view kName = "place_own_embeddings";
  Tensor adapters, tokens;
  OwnedTokens owned;
  Tensor rows, x;

  auto fields() {
    return std::array{in("adapters", adapters), in("tokens", tokens), nested(owned),
                      in("rows", rows), patched("x", x)};
  }
  static double flops() { return 0; }
};

/// Each row of the fp32 `logits` takes those of its adapter's tokens from `own` (R, K).
struct PlaceOwnLogits {
  static constexpr std::string_view kName = "place_own_logits";
  Tensor adapters;
  OwnedTokens owned;
  Tensor own, logits;

  auto fields() {
    return std::array{in("adapters", adapters), nested(owned), in("own", own),
                      patched("logits", logits)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
