#pragma once

#include <string_view>

namespace kiln::test {

/// The tuned kernels that each test of ops_test.cpp checks on Hopper. A line has the test's name,
/// and then OP=VARIANT:SHAPES for each kernel. A test that fails prints its new line.
inline constexpr std::string_view kTunedVariants = R"(
Accumulates/GpuBf16 adapted_matmul=hopper:4 adapter_backward=one_pass:4 adapter_forward=one_pass:4 attention=hopper:5 attention=mma:5 attention_backward=hopper:5 attention_backward=mma:5 classifier=in_shared:2 decode_attention=in_registers:2 decode_experts=streamed:3 decode_matmul=after_matmul:3 decode_matmul=row_groups:9 decode_matmul=staged:21 decode_model=hopper:1 decode_model=hopper_batch:1 encoder_backward=atomic:4 encoder_backward=sorted:4 expert_dweight=hopper:4 expert_dweight=mma:4 expert_matmul=hopper:6 expert_matmul=mma:6 fp8_adapted_matmul=hopper:2 fp8_cast=patches:2 fp8_expert_matmul=hopper:3 fp8_matmul_swiglu=hopper:2 fp8_matmul_swiglu_backward=hopper:2 gelu_backward=packed:1 head=hopper:6 layernorm=in_registers:3 layernorm=wide:3 layernorm_backward=one_pass:4 matmul=hopper:4 matmul_dinput=hopper:3 matmul_gelu=hopper:2 matmul_gelu_backward=hopper:2 matmul_swiglu=hopper:3 matmul_swiglu_backward=hopper:4 paged_attention=mma:3 paged_decode_attention=mma:5
AdaptersWithOddRowsAndManyTiles/GpuBf16 adapted_matmul=hopper:8 adapter_backward=one_pass:8 adapter_forward=one_pass:8 fp8_adapted_matmul=hopper:4
AtEveryBlockSize/GpuBf16 adapted_matmul=hopper:2 adapter_backward=one_pass:4 adapter_forward=one_pass:4 attention=hopper:5 attention=mma:5 attention_backward=hopper:5 attention_backward=mma:5 classifier=in_shared:2 decode_attention=in_registers:2 decode_experts=streamed:3 decode_matmul=after_matmul:3 decode_matmul=row_groups:9 decode_matmul=staged:21 decode_model=hopper:1 decode_model=hopper_batch:1 encoder_backward=atomic:3 encoder_backward=sorted:3 expert_dweight=hopper:4 expert_dweight=mma:4 expert_matmul=hopper:6 expert_matmul=mma:6 fp8_adapted_matmul=hopper:2 fp8_attention_backward=hopper:2 fp8_cast=patches:4 fp8_expert_matmul=hopper:3 fp8_head=hopper:3 fp8_layernorm=staged:2 fp8_layernorm_backward=staged:2 fp8_matmul_gelu=hopper:2 fp8_matmul_gelu=patches:2 fp8_matmul_gelu_backward=hopper:2 fp8_matmul_gelu_backward=patches:2 fp8_matmul_swiglu=hopper:4 fp8_matmul_swiglu_backward=hopper:4 gelu_backward=packed:1 head=hopper:6 layernorm=in_registers:3 layernorm=wide:3 layernorm_backward=one_pass:4 matmul=hopper:4 matmul_dinput=hopper:3 matmul_gelu=hopper:2 matmul_gelu_backward=hopper:2 matmul_swiglu=hopper:3 matmul_swiglu_backward=hopper:4 paged_attention=mma:3 paged_decode_attention=mma:5
DecodingAModelAtTheWidthsOfGpt2/GpuBf16 decode_model=hopper:8 decode_model=hopper_batch:4
DecodingWideAndManyRows/GpuBf16 decode_attention=in_registers:4 decode_matmul=after_matmul:16 decode_matmul=row_groups:51 decode_matmul=staged:102 paged_attention=mma:9 paged_decode_attention=mma:25
DecodingWideBatches/GpuBf16 decode_matmul=after_matmul:9 decode_matmul=row_groups:9
DeltaNetWithOddRowsAndHeadsOf128/GpuBf16 delta_rule=hopper:6 delta_rule=mma:6 delta_rule_backward=hopper:6 delta_rule_backward=mma:6
ExpertsWithOddWidthsAndManyTiles/GpuBf16 decode_experts=streamed:9 expert_dweight=hopper:8 expert_dweight=mma:8 expert_matmul=hopper:12 expert_matmul=mma:12 fp8_expert_matmul=hopper:6
Fp8WithPartTilesAndManyTiles/GpuBf16 fp8_attention_backward=hopper:2 fp8_cast=patches:8 fp8_head=hopper:3 fp8_layernorm=staged:6 fp8_layernorm_backward=staged:6 fp8_matmul=hopper:3 fp8_matmul_gelu=hopper:4 fp8_matmul_gelu=patches:4 fp8_matmul_gelu_backward=hopper:4 fp8_matmul_gelu_backward=patches:4
HeadsOf256And512/GpuBf16 attention=hopper:20 attention=mma:20 attention_backward=hopper:20 attention_backward=mma:20 paged_attention=mma:6 paged_decode_attention=mma:10
LargeVocabulary/GpuBf16 classifier=in_shared:2
LongAttentionAndOtherHeadSizes/GpuBf16 attention=hopper:20 attention=mma:20 attention_backward=hopper:20 attention_backward=mma:20 decode_attention=in_registers:10
ManyRows/GpuBf16 encoder_backward=atomic:3 encoder_backward=sorted:3 layernorm_backward=one_pass:4
Misaligned/GpuBf16 classifier=in_shared:2 encoder_backward=atomic:3 encoder_backward=sorted:3 gelu_backward=packed:1
OddRowsWithHeadsOf128/GpuBf16 attention=hopper:5 attention=mma:5 attention_backward=hopper:5 attention_backward=mma:5
OddShape/GpuBf16 adapter_backward=one_pass:1 adapter_forward=one_pass:4 classifier=in_shared:2 encoder_backward=atomic:3 encoder_backward=sorted:3 expert_dweight=hopper:1 expert_dweight=mma:4 expert_matmul=hopper:1 expert_matmul=mma:6 gelu_backward=packed:1
OddWidth/GpuBf16 classifier=in_shared:2 encoder_backward=atomic:3 encoder_backward=sorted:3 expert_dweight=mma:1 expert_matmul=mma:3 gelu_backward=packed:1
OneToken/GpuBf16 adapted_matmul=hopper:2 adapter_backward=one_pass:4 adapter_forward=one_pass:4 attention=hopper:5 attention=mma:5 attention_backward=hopper:5 attention_backward=mma:5 classifier=in_shared:2 decode_attention=in_registers:2 decode_experts=streamed:3 decode_matmul=after_matmul:3 decode_matmul=row_groups:9 decode_matmul=staged:21 decode_model=hopper:2 decode_model=hopper_batch:1 encoder_backward=atomic:3 encoder_backward=sorted:3 expert_dweight=hopper:4 expert_dweight=mma:4 expert_matmul=hopper:6 expert_matmul=mma:6 fp8_adapted_matmul=hopper:2 fp8_cast=patches:2 fp8_expert_matmul=hopper:3 fp8_matmul_swiglu=hopper:2 fp8_matmul_swiglu_backward=hopper:2 gelu_backward=packed:1 head=hopper:6 layernorm=in_registers:3 layernorm=wide:3 layernorm_backward=one_pass:4 matmul=hopper:4 matmul_dinput=hopper:3 matmul_gelu=hopper:2 matmul_gelu_backward=hopper:2 matmul_swiglu=hopper:3 matmul_swiglu_backward=hopper:4 paged_attention=mma:3 paged_decode_attention=mma:5
SwigluWithPartTilesAndSeveralBands/GpuBf16 fp8_matmul_swiglu=hopper:8 fp8_matmul_swiglu_backward=hopper:8 matmul_swiglu=hopper:9 matmul_swiglu_backward=hopper:8
WideRows/GpuBf16 encoder_backward=atomic:12 encoder_backward=sorted:12 layernorm=in_registers:3 layernorm=wide:12 layernorm_backward=one_pass:12
)";

}  // namespace kiln::test
