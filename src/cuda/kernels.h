#pragma once

#include <array>
#include <vector>

#include "ops/variant.h"

namespace kiln::cuda {

using Variants = std::vector<Variant>;

// Each kernel file ends with the list of its variants.
Variants hopper_mlp_variants();
Variants hopper_fp8_variants();
Variants hopper_head_variants();
Variants hopper_attention_variants();
Variants hopper_decode_variants();
Variants cudnn_attention_variants();
Variants tiled_attention_variants();
Variants encoder_variants();
Variants sort_variants();
Variants encoder_backward_variants();
Variants layernorm_variants();
Variants layernorm_backward_variants();
Variants matmul_variants();
Variants fp8_variants();
Variants bias_grad_variants();
Variants gelu_variants();
Variants classifier_variants();
Variants dropout_variants();
Variants convert_variants();
Variants global_norm_variants();
Variants adamw_variants();
Variants muon_variants();
Variants screen_variants();
Variants decode_matmul_variants();
Variants decode_attention_variants();
Variants sample_variants();

/// Where two files serve one op, the earlier is preferred.
inline constexpr std::array kVariantLists{hopper_mlp_variants,
                                          hopper_fp8_variants,
                                          hopper_head_variants,
                                          hopper_attention_variants,
                                          hopper_decode_variants,
                                          cudnn_attention_variants,
                                          tiled_attention_variants,
                                          encoder_variants,
                                          sort_variants,
                                          encoder_backward_variants,
                                          layernorm_variants,
                                          layernorm_backward_variants,
                                          matmul_variants,
                                          fp8_variants,
                                          bias_grad_variants,
                                          gelu_variants,
                                          classifier_variants,
                                          dropout_variants,
                                          convert_variants,
                                          global_norm_variants,
                                          adamw_variants,
                                          muon_variants,
                                          screen_variants,
                                          decode_matmul_variants,
                                          decode_attention_variants,
                                          sample_variants};

}  // namespace kiln::cuda
