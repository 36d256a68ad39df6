#pragma once

// These ops decode one token for each of R rows. `positions` (R) says where each row's token
// stands, and a layer's `cache` (R, capacity, 2C) holds the keys and then the values of the tokens
// before.

#include "ops/operand.h"
#include "ops/parameters.h"

namespace kiln {

/// y = h · weightᵀ + bias (optional), through GELU if `gelu`. With no `norm_weight`, h is x.
/// Otherwise it is AddNorm's y, and `branch` and `sum` are AddNorm's too. With no bias, y may be
/// fp32. The parameters are read while earlier ops still run, so none of those may write them.
struct DecodeMatmul {
  static constexpr std::string_view kName = "decode_matmul";
  Tensor x, branch, norm_weight, norm_bias, weight, bias, sum, y;
  bool gelu = false;
  Operands operands() {
    return {in("x", x),
            in("branch", branch),
            in("norm_weight", norm_weight),
            in("norm_bias", norm_bias),
            in("weight", weight),
            in("bias", bias),
            out("sum", sum),
            out("y", y)};
  }
};

/// Copies the keys and values of qkv (R, T, 3C) to the cache's first T places. A qkv of one row
/// serves all of the cache's.
struct FillCache {
  static constexpr std::string_view kName = "fill_cache";
  Tensor qkv, cache;
  Operands operands() { return {in("qkv", qkv), out("cache", cache, true)}; }
};

/// Adds the key and value of qkv (R, 1, 3C) to the cache, and attends to all up to there. The
/// positions and the cache are read early, like DecodeLinear's parameters.
struct DecodeAttention {
  static constexpr std::string_view kName = "decode_attention";
  Tensor qkv, positions, cache, y;
  int64_t heads = 0;
  Operands operands() {
    return {in("qkv", qkv), in("positions", positions), out("cache", cache, true), out("y", y)};
  }
};

/// All that lies between the embedding x (R, 1, C) and the fp32 logits: each block with its cache,
/// the last LayerNorm and the head.
struct DecodeModel {
  static constexpr std::string_view kName = "decode_model";
  Tensor x, positions;
  std::vector<Block> blocks;
  std::vector<Tensor> caches;
  Affine lnf;
  Tensor wte, logits;
  int64_t heads = 0;
  Operands operands() {
    Operands all{in("x", x), in("positions", positions), in("wte", wte), out("logits", logits)};
    const auto add = [&](std::string_view weight, std::string_view bias, Affine& layer) {
      all.insert(all.end(), {in(weight, layer.weight), in(bias, layer.bias)});
    };
    for (Block& block : blocks) {
      for (Affine* norm : {&block.ln1, &block.ln2}) add("norm_weight", "norm_bias", *norm);
      for (Affine* linear : {&block.qkv, &block.proj, &block.up, &block.down})
        add("weight", "bias", *linear);
    }
    add("norm_weight", "norm_bias", lnf);
    for (Tensor& cache : caches) all.push_back(out("cache", cache, true));
    return all;
  }
};

/// The filters apply in this order. A token that ties with the last one kept is kept too.
struct Sampling {
  float temperature = 1;  ///< 0 takes the first of the likeliest tokens.
  int64_t top_k = 0;      ///< Keeps this many tokens; 0 keeps all.
  float top_p = 1;        ///< Keeps the fewest of those that have this share of their probability.
};

/// Picks each row's next token from its first `vocab` fp32 logits: the first id whose cumulative
/// probability exceeds the draw. `draws` (fp32 in [0, 1)) and `history` are (R, N) rings, indexed
/// by position mod N. The token goes to `tokens` and `history`, and the position grows by 1.
struct Sample {
  static constexpr std::string_view kName = "sample";
  Tensor logits, draws, positions, tokens, history;
  int64_t vocab = 0;
  Sampling sampling{};
  Operands operands() {
    return {in("logits", logits), in("draws", draws), out("positions", positions, true),
            out("tokens", tokens), out("history", history, true)};
  }
};

}  // namespace kiln
