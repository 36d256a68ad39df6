#pragma once

#include "ops/variant.h"

namespace kiln::cpu {

bool encoder(Call& call, const Embedding& op);
bool sort_tokens(Call& call, const SortTokens& op);
bool encoder_backward(Call& call, const EmbeddingBackward& op);
bool layernorm(Call& call, const LayerNorm& op);
bool layernorm_backward(Call& call, const LayerNormBackward& op);
bool linear(Call& call, const Matmul& op);
bool linear_input_grad(Call& call, const MatmulInputGrad& op);
bool linear_weight_grad(Call& call, const MatmulWeightGrad& op);
bool bias_grad(Call& call, const BiasGrad& op);
bool gelu(Call& call, const Gelu& op);
bool gelu_backward(Call& call, const GeluBackward& op);
bool attention(Call& call, const Attention& op);
bool attention_backward(Call& call, const AttentionBackward& op);
bool classifier(Call& call, const CrossEntropy& op);
bool dropout(Call& call, const Dropout& op);
bool convert(Call& call, const Convert& op);
bool global_norm(Call& call, const GlobalNorm& op);
bool adamw(Call& call, const AdamW& op);
bool muon(Call& call, const Muon& op);
bool quantize(Call& call, const Fp8Cast& op);
bool fp8_linear(Call& call, const Fp8Matmul& op);
bool rescale(Call& call, const Fp8Rescale& op);
bool screen(Call& call, const OutlierCheck& op);
bool decode_linear(Call& call, const DecodeMatmul& op);
bool fill_cache(Call& call, const FillCache& op);
bool decode_attention(Call& call, const DecodeAttention& op);
bool sample(Call& call, const Sample& op);

}  // namespace kiln::cpu
