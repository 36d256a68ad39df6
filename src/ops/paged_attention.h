#pragma once

#include "ops/attention_shape.h"
#include "ops/op.h"

namespace kiln {

/// Attention for R tokens of any sequences, whose keys and values lie in pages of a shared cache
/// (pages, tokens in a page, 2 · kv width). Row r of `page_tables` lists the pages of token r's
/// sequence in order, and `positions` (R) says where the token stands in it.
///
/// All keys and values of qkv (R, 1, ·) enter the cache first. Then each token attends to its
/// sequence up to itself, so several rows may be neighbours in one prompt. The cache is in the
/// working precision or in E4M3, which takes larger values as its largest.
struct PagedAttention {
  static constexpr std::string_view kName = "paged_attention";
  Tensor qkv, positions, page_tables, cache, y;
  AttentionShape shape{};
  Tensor sinks{};  ///< As in sinks.h.

  auto fields() {
    return std::array{in("qkv", qkv),
                      in("positions", positions),
                      in("page_tables", page_tables),
                      patched("cache", cache),
                      out("y", y),
                      nested(shape),
                      optional(in("sinks", sinks))};
  }
  static double flops() { return 0; }
  /// The tensor cores need the probabilities rounded. `simple` keeps them in fp32.
  static int roundings(std::string_view output, std::string_view variant = {}) {
    return output == "y" && variant != "simple" ? 1 : 0;
  }
};

/// PagedAttention for rows that all belong to different sequences. With `frequencies`, it takes the
/// queries and keys as the op Rope would leave them, or with the two weights too, as QkNorm would.
/// Those, the positions, the tables and the cache are read while earlier ops still run, so none of
/// those may write them.
struct PagedDecodeAttention {
  static constexpr std::string_view kName = "paged_decode_attention";
  PagedAttention plain;
  Tensor frequencies{};
  float factor = 1;
  Tensor q_weight{}, k_weight{};
  float epsilon = 0;

  auto fields() {
    return std::array{nested(plain),
                      optional(in("frequencies", frequencies)),
                      setting("factor", factor != 1),
                      optional(in("q_weight", q_weight)),
                      optional(in("k_weight", k_weight)),
                      setting("epsilon", epsilon)};
  }
  static double flops() { return 0; }
  [[nodiscard]] int roundings(std::string_view output) const {
    return PagedAttention::roundings(output) + (frequencies && output == "y" ? 2 : 0);
  }
};

}  // namespace kiln
