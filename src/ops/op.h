#pragma once

// Each op is declared once, in the headers below, as its arguments and its contract. Activations
// are (B, T, ·) in the working precision, and N = B·T. Sums are formed in fp32. An operand marked
// optional may be an empty tensor. A parameter's gradient is fp32 or in the working precision;
// `accumulate` adds to it instead of overwriting it, so gradients never need zeroing.

#include <variant>

#include "ops/decode_ops.h"
#include "ops/fp8_ops.h"
#include "ops/model_ops.h"
#include "ops/optimizer_ops.h"

namespace kiln {

using Op =
    std::variant<Embedding, SortTokens, EmbeddingBackward, LayerNorm, LayerNormBackward, Matmul,
                 MatmulInputGrad, MatmulWeightGrad, BiasGrad, Gelu, GeluBackward, MatmulGelu,
                 MatmulGeluBackward, Attention, AttentionBackward, CrossEntropy, HeadLoss, Dropout,
                 Convert, GlobalNorm, AdamW, Muon, OutlierCheck, Fp8Cast, Fp8Matmul, Fp8MatmulGelu,
                 Fp8MatmulGeluBackward, Fp8LayerNorm, Fp8LayerNormBackward, Fp8AttentionBackward,
                 Fp8Rescale, DecodeMatmul, FillCache, DecodeAttention, DecodeModel, Sample>;

[[nodiscard]] std::string_view name_of(const Op& op);
/// The operands that are not empty. They point into `op`.
[[nodiscard]] Operands operands_of(Op& op);
/// The op's name with its operands' dtypes and shapes, for messages.
[[nodiscard]] std::string describe(Op op);

}  // namespace kiln
