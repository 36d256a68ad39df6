#pragma once

#include <optional>

#include "model/rotary.h"
#include "ops/attention_shape.h"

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
};

enum class Activation : uint8_t { kGelu, kSwiglu };

struct MlpSpec {
  int64_t width;
  Activation activation;
  bool fused_gate_up;  ///< SwiGLU's gates and values are one parameter, with the gates first.
  bool bias;
};

/// Whether a branch's norm takes its input or its output.
enum class NormPlace : uint8_t { kBefore, kAfter };

/// One layer, as data. Its parameters, its cache and its FLOPs follow from this.
struct LayerSpec {
  AttentionSpec attention;
  MlpSpec mlp;
  NormPlace norm_place;
};

}  // namespace kiln
