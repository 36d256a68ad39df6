#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/host_tensor.h"
#include "kiln/error.h"
#include "model/batch.h"
#include "model/weights.h"
#include "ops/plan.h"
#include "system/file.h"

namespace kiln::test {

/// Skips the running test if there is no GPU, or fails it if KILN_REQUIRE_GPU is set.
void require_gpu();

class GpuTest : public testing::Test {
 protected:
  void SetUp() override { require_gpu(); }
};

struct Target {
  const char* name;
  bool gpu;
  DType dtype;
  bool cudnn = true;
};
inline constexpr Target kCpu{"Cpu", false, DType::kF32};
inline constexpr Target kGpuFp32{"GpuFp32", true, DType::kF32};
inline constexpr Target kGpuBf16{"GpuBf16", true, DType::kBF16};
inline constexpr Target kGpuBf16NoCudnn{"GpuBf16NoCudnn", true, DType::kBF16, false};

inline std::ostream& operator<<(std::ostream& out, const Target& target) {
  return out << target.name;
}

/// Back ends are shared between tests, so that library plans are built once.
Compute compute_for(const Target& target);

class TargetTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    if (GetParam().gpu) require_gpu();
  }
  static Compute compute() { return compute_for(GetParam()); }
  /// The CPU imitates FP8.
  static bool can_train_in_fp8() { return !GetParam().gpu || compute().backend->info().has_fp8; }
  static Compute compute_in_fp8() {
    Compute on = compute();
    if (GetParam().gpu) on.dtype = DType::kBF16;
    on.fp8 = true;
    return on;
  }
};

#define KILN_ON_ALL_TARGETS(Suite)                                                                \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values(kCpu, kGpuFp32, kGpuBf16, kGpuBf16NoCudnn), \
                           testing::PrintToStringParamName())

class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  Path operator/(const std::string& name) const { return path_ / name; }
  [[nodiscard]] Path write(const std::string& name, std::string_view bytes) const;

 private:
  Path path_;
};

/// Heads of 64, so that the tuned kernels apply.
inline const Config kSmall{.layers = 2, .heads = 2, .channels = 128, .context = 128, .vocab = 331};
inline const Config kOdd{.layers = 2, .heads = 4, .channels = 60, .context = 41, .vocab = 331};

/// Grouped queries, heads wider than their share of the channels, QK-norm, and a head of its own.
inline const Config kQwen3{.layers = 2,
                           .heads = 4,
                           .channels = 128,
                           .context = 128,
                           .vocab = 331,
                           .family = find_family("qwen3"),
                           .kv_heads = 2,
                           .head_size = 64,
                           .tied = false};
/// Odd sizes, biases on q, k and v only, YaRN, and a window in the second layer.
inline const Config kOddQwen2{.layers = 2,
                              .heads = 6,
                              .channels = 60,
                              .context = 41,
                              .vocab = 331,
                              .family = find_family("qwen2"),
                              .kv_heads = 2,
                              .mlp = 70,
                              .window = 9,
                              .first_window_layer = 1,
                              .rope = {.scaling = RopeScaling::kYarn,
                                       .factor = 4,
                                       .original_context = 10,
                                       .fast_turns = 32,
                                       .attention_factor = 1.125}};

/// Constant factors on the embedding, the scores, the branches and the logits.
inline const Config kGranite = *parse_config(
    "arch=granite,layers=2,heads=2,channels=128,context=128,embedding_scale=3,branch_scale=0.22,"
    "attention_scale=0.3,logit_divisor=1.7",
    331);
/// Norms after the branches and across the heads, and a window in the first layer.
inline const Config kOlmo3 = *parse_config(
    "arch=olmo3,layers=2,heads=2,kv_heads=1,channels=128,context=128,window=13,window_interval=2",
    331);
/// Fused matrices, and RoPE on three quarters of each head.
inline const Config kPhi3 = *parse_config(
    "arch=phi3,layers=2,heads=2,kv_heads=1,channels=128,context=128,rope_fraction=0.75", 331);

/// DeltaNet with two value heads for each key head, and then gated attention with heads of 256.
inline const Config kQwen35 = *parse_config(
    "arch=qwen3_5,layers=2,heads=2,kv_heads=1,channels=128,head_size=256,context=128,"
    "attention_interval=2,delta_key_heads=2,delta_value_heads=4,delta_key_size=128,"
    "delta_value_size=128",
    331);
/// Norms around the branches, GeGLU, and a RoPE for each kind of layer.
inline const Config kGemma3 = *parse_config(
    "arch=gemma3,layers=2,heads=2,kv_heads=1,channels=128,context=128,window=13,window_interval=2",
    331);
/// Heads of 256 and 512, three layers that borrow keys and values, an embedding for each layer, and
/// capped logits.
inline const Config kGemma4 = *parse_config(
    "arch=gemma4,layers=5,heads=2,kv_heads=1,channels=128,head_size=256,global_head_size=512,"
    "mlp=128,context=128,window=13,window_interval=2,shared_kv_layers=3,double_shared_mlp=true,"
    "layer_input_size=64,logit_cap=4",
    331);

/// Each kind of mixture: after a dense layer; beside a gated MLP; with biases, a limit that is
/// reached, and sinks; and with norms of its own.
inline const Config kQwen3Moe = *parse_config(
    "arch=qwen3_moe,layers=2,heads=2,channels=128,context=128,experts=8,first_expert_layer=1,"
    "renormalise_gates=false",
    331);
inline const Config kQwen35Moe = *parse_config(
    "arch=qwen3_5_moe,layers=2,heads=2,channels=128,context=128,attention_interval=1,mlp=64", 331);
inline const Config kGptOss = *parse_config(
    "arch=gpt_oss,layers=2,heads=2,kv_heads=1,channels=128,context=128,window=13,expert_limit=0.5",
    331);
inline const Config kGemma4Moe = *parse_config(
    "arch=gemma4,layers=2,heads=2,kv_heads=1,channels=128,context=128,window=13,mlp=128,experts=8,"
    "active_experts=3,expert_width=64",
    331);

/// Each token picks all of four experts, so no rounding can change a route, and results differ only
/// as those of a dense model do.
inline Config with_fixed_routes(Config config) {
  config.experts = config.active_experts = 4;
  config.balance_weight = 0;
  return config;
}

/// Whether the GPU is an H100 or an H200, and KILN_NO_HOPPER is not set.
bool runs_hopper_kernels();

/// Fresh weights with noise on every parameter, so that no bias is 0 and no scale is 1.
HostWeights noisy_weights(const Config& config);

/// All parameters one after the other, in fp32.
Tensor flattened(const WeightSource& weights);

/// Random tokens and targets on the host.
Batch random_batch(const Config& config, int64_t rows, int64_t seq, uint64_t seed = 1);

bool same_bytes(const Tensor& a, const Tensor& b);

template <class Work>
void expect_rejected(const Work& work, const std::vector<std::string>& phrases) {
  try {
    work();
    ADD_FAILURE() << "no InputError; expected one with " << testing::PrintToString(phrases);
  } catch (const InputError& error) {
    for (const std::string& phrase : phrases) EXPECT_THAT(error.what(), testing::HasSubstr(phrase));
  }
}

}  // namespace kiln::test
