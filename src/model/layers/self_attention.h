#pragma once

#include "model/batch.h"
#include "model/layers/norm.h"
#include "model/layers/shared_tensors.h"

namespace kiln {

/// Rotary positions, if there are frequencies. There is one for each pair that turns.
struct Rotary {
  Tensor frequencies{};
  float factor = 1;
};

struct SelfAttention {
  Linear qkv{}, proj{};
  Norm q_norm{}, k_norm{};
  bool norms_span_heads = false;
  AttentionShape shape{};
  // The next three are as in AttentionSpec. All but the plain layout need a norm on each head.
  QkvLayout layout{};
  int64_t kv_layer = 0;
  bool lends_kv = false;
  Rotary rotary{};
  int64_t dropout_site = 0;
  Param sinks{};
};

/// What attention's forward pass leaves for its backward pass.
struct SavedAttention {
  Tensor qkv;               ///< After QK-norm and RoPE, in the batch's rows.
  Tensor raw_qkv, rstd;     ///< QK-norm's input and scales, if the layer has that norm.
  Tensor attended;          ///< Attention's result.
  Tensor attended_in_rows;  ///< The same, unless the batch shares prefixes.
  MatmulInput gated;        ///< The input of `proj`: `attended`, times the gates if there are any.
  Tensor lse;               ///< The log of each softmax's denominator.
};

/// A `cache` gets the keys and values. When decoding, it also gives those of earlier tokens.
[[nodiscard]] Tensor self_attention(Ops& op, const SelfAttention& w, MatmulInput& x,
                                    const Batch& batch, const Tensor& cache, SharedTensors& shared,
                                    SavedAttention& saved);

/// Turns `d` from the gradient of the output into that of x. Each step frees the one before it. The
/// caller has filled the bias gradient of `proj`.
void self_attention_backward(Ops& op, const SelfAttention& w, MatmulInput& d, const MatmulInput& x,
                             const Batch& batch, SharedTensors& shared,
                             const SavedAttention& saved);

}  // namespace kiln
