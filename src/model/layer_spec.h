#pragma once

#include <optional>

#include "model/rotary.h"
#include "ops/delta_shape.h"
#include "ops/qkv_layout.h"

namespace kiln {

/// Which values of the queries, and of the keys, share one RMSNorm.
enum class QkNormKind : uint8_t { kNone, kEachHead, kAllHeads };

struct AttentionSpec {
  AttentionShape shape;
  std::optional<RopeConfig> rope;  ///< Empty if the layer has no rotary positions.
  double scale;                    ///< Of the scores. It is usually 1/√head_size.
  QkNormKind qk_norm;
  bool fused_qkv;  ///< Q, K and V are one parameter, and so share one adapter.
  bool qkv_bias, proj_bias;
  QkvLayout layout;
  int64_t kv_layer;  ///< The layer that computes the keys and values, which is usually this one.
  bool lends_kv;     ///< Later layers take this one's keys and values.
  bool has_sinks;    ///< As in ops/sinks.h.
};

enum class Activation : uint8_t { kGelu, kSwiglu, kGeglu };

[[nodiscard]] constexpr bool is_gated(Activation activation) {
  return activation != Activation::kGelu;
}

struct MlpSpec {
  int64_t width;
  Activation activation;
  bool fused_gate_up;  ///< The gates and the values are one parameter, with the gates first.
  bool bias;
};

/// What all tokens pass through beside their experts.
enum class SharedMlp : uint8_t {
  kNone,
  kGated,   ///< The layer's MLP, whose output is multiplied by σ of one more logit.
  kNormed,  ///< The layer's MLP. It, the experts and the router each have norms of their own.
};

/// A mixture of `count` gated MLPs, of which each token picks some.
struct ExpertsSpec {
  int64_t count, picks, width;
  bool renormalise;  ///< As in RoutingRule.
  double limit;      ///< As in Glu.
  bool bias;         ///< Of the router and of the experts.
  SharedMlp shared;
};

/// Whether a branch has a norm on its input, on its output, or on both.
enum class NormPlace : uint8_t { kBefore, kAfter, kAround };

/// One layer, as data. Its parameters, its cache and its FLOPs follow from this.
struct LayerSpec {
  AttentionSpec attention;          ///< All zeros if `delta` is set.
  std::optional<DeltaShape> delta;  ///< Gated DeltaNet takes the place of attention.
  MlpSpec mlp;
  std::optional<ExpertsSpec> experts;  ///< They take the place of the MLP, unless they share it.
  NormPlace norm_place;
  int64_t input_size;  ///< Of the layer's own embedding, which a third branch adds; 0 for none.
  bool has_scalar;     ///< The layer's result is multiplied by a stored number.
};

}  // namespace kiln
