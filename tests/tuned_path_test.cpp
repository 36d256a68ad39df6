// Which variant runs at each benchmarked shape. A fast kernel that declined would pass all other
// tests.

#include <set>

#include "support.h"
#include "train/loop/step.h"

namespace kiln::test {
namespace {

using Choices = std::set<std::string>;

struct ChoiceRecorder final : Observer {
  void observe(const Op& op, std::string_view variant, const std::function<void()>& run) override {
    choices.insert(std::string(op.name()) + "=" + std::string(variant));
    run();
  }

  Choices choices;
};

class TunedPath : public GpuTest {
 protected:
  /// Other cards, and one with KILN_NO_HOPPER set, must find a way without Hopper's kernels.
  static void expect_on_hopper(const Choices& found,
                               const testing::Matcher<const Choices&>& wanted) {
    if (runs_hopper_kernels()) {
      EXPECT_THAT(found, wanted);
    } else {
      EXPECT_THAT(found, testing::Each(testing::Not(testing::HasSubstr("=hopper"))));
    }
  }

  /// Each OP=VARIANT that `work` chooses, on a dry run. An unfused op shows as its parts.
  static Choices choices_of(const std::function<void(Executor&)>& work) {
    Arena arena;
    ChoiceRecorder recorder;
    Executor executor(*compute_for(kGpuBf16).backend, arena, {.dry = true, .observer = &recorder});
    work(executor);
    return recorder.choices;
  }

  static Choices in_training(std::string_view model, int64_t batch, int64_t seq, bool fp8 = false,
                             int64_t rank = 0) {
    Config config = config_of(model);
    config.lora.rank = rank;
    Compute on = compute_for(kGpuBf16);
    on.fp8 = fp8;
    return choices_of([&](Executor& executor) {
      TrainingState(on, executor, config, {.batch = batch, .seq = seq}).step(executor);
    });
  }

  static Choices in_decoding(std::string_view model, int64_t rows) {
    return choices_of([&](Executor& executor) {
      const Weights weights = load_weights(executor, {config_of(model)}, DType::kBF16);
      const Tensor ids = executor.allocate({rows, 1}, DType::kI32);
      const KvCache cache(executor, weights, rows, 256);
      const Tensor tables = decodes_with_pages(weights.config(), rows) ? ids : Tensor();
      std::ignore = decode(
          executor, weights,
          {.tokens = ids, .positions = ids, .page_tables = tables, .state_slots = ids}, cache);
    });
  }

 private:
  static Config config_of(std::string_view model) {
    return parse_config(model, 0).value_or(Config());
  }
};

Choices with(Choices choices, const Choices& more) {
  choices.insert(more.begin(), more.end());
  return choices;
}

Choices in_every_step() {
  return {"encoder=packed", "sort_tokens=radix",  "encoder_backward=sorted", "attention=hopper",
          "head=hopper",    "global_norm=packed", "screen=one_block",        "adamw=packed"};
}

/// A head of several chunks also converts their sum.
Choices but_convert(Choices choices) {
  choices.erase("convert=packed");
  return choices;
}

constexpr std::string_view kSmolLm =
    "arch=llama,layers=30,heads=9,kv_heads=3,channels=576,mlp=1536,context=2048,vocab=49152";
constexpr std::string_view kLlama1b =
    "arch=llama,layers=16,heads=32,kv_heads=8,channels=2048,mlp=8192,context=2048,vocab=128256";

constexpr std::string_view kQwen35Layers =
    "arch=qwen3_5,layers=4,heads=16,kv_heads=4,channels=2560,head_size=256,mlp=9216,context=2048,"
    "vocab=248320,delta_value_heads=32";
constexpr std::string_view kGemma4Layers =
    "arch=gemma4,layers=12,heads=8,kv_heads=2,channels=2560,head_size=256,global_head_size=512,mlp="
    "10240,context=2048,vocab=262144,"
    "shared_kv_layers=6,layer_input_size=256,logit_cap=30";

TEST_F(TunedPath, TrainsAndDecodesQwen35AndGemma4) {
  const Choices of_both{"attention=hopper", "attention_backward=hopper", "head=hopper",
                        "matmul_swiglu=hopper", "matmul_swiglu_backward=hopper"};
  expect_on_hopper(
      in_training(kQwen35Layers, 4, 2048),
      testing::IsSupersetOf(with(of_both, {"delta_rule=hopper", "delta_rule_backward=hopper"})));
  expect_on_hopper(in_training(kGemma4Layers, 2, 2048), testing::IsSupersetOf(of_both));
  for (const std::string_view model : {kQwen35Layers, kGemma4Layers})
    expect_on_hopper(in_decoding(model, 1),
                     testing::IsSupersetOf({"decode_matmul=staged", "paged_decode_attention=mma"}));
}

TEST_F(TunedPath, TrainsAndDecodesExperts) {
  constexpr std::string_view kLayers =
      "arch=qwen3_moe,layers=2,heads=32,kv_heads=4,channels=2048,head_size=128,context=2048,vocab="
      "151936,experts=128,active_experts=8,expert_width=768";
  expect_on_hopper(in_training(kLayers, 4, 2048),
                   testing::IsSupersetOf({"expert_matmul=hopper", "expert_dweight=hopper"}));
  // With LoRA, only long batches repay the experts' casts.
  EXPECT_FALSE(in_training(kLayers, 4, 2048, true, 16).contains("fp8_expert_matmul=hopper"));
  expect_on_hopper(in_training(kLayers, 16, 2048, true, 16),
                   testing::Contains("fp8_expert_matmul=hopper"));
  expect_on_hopper(in_decoding(kLayers, 1),
                   testing::IsSupersetOf({"decode_matmul=staged", "decode_experts=streamed"}));
}

TEST_F(TunedPath, TrainsGpt2InBf16) {
  const Choices wanted = with(
      in_every_step(), {"layernorm=in_registers", "layernorm_backward=one_pass", "matmul=cublaslt",
                        "matmul_dinput=cublaslt", "matmul_dweight=cublaslt", "matmul_gelu=hopper",
                        "matmul_gelu_backward=hopper", "attention_backward=hopper"});
  expect_on_hopper(but_convert(in_training("d12", 64, 1024)), wanted);
  expect_on_hopper(in_training("d12", 4, 1024), wanted);
  expect_on_hopper(in_training("d12", 4, 64), wanted);
  expect_on_hopper(but_convert(in_training("d48", 16, 1024)), wanted);
}

TEST_F(TunedPath, TrainsGpt2InFp8) {
  // The final norm and the first block's input gradient are not cast. cuBLASLt has the long sums.
  Choices wanted = with(
      in_every_step(), {"fp8_head=hopper", "layernorm=in_registers", "layernorm_backward=one_pass",
                        "fp8_layernorm=staged", "fp8_layernorm_backward=staged", "fp8_cast=patches",
                        "fp8_matmul=hopper", "fp8_matmul=cublaslt", "fp8_matmul_gelu=hopper",
                        "fp8_matmul_gelu_backward=hopper", "fp8_attention_backward=hopper",
                        "fp8_rescale=each", "fp8_dither=each"});
  wanted.erase("head=hopper");
  expect_on_hopper(but_convert(in_training("d12", 64, 1024, true)), wanted);
  expect_on_hopper(but_convert(in_training("d48", 16, 1024, true)), wanted);
}

TEST_F(TunedPath, TrainsLlama) {
  const Choices wanted =
      with(in_every_step(),
           {"layernorm=in_registers", "layernorm_backward=one_pass", "matmul=cublaslt",
            "matmul_dinput=cublaslt", "matmul_dweight=cublaslt", "rope=packed",
            "matmul_swiglu=hopper", "matmul_swiglu_backward=hopper", "attention_backward=hopper"});
  expect_on_hopper(but_convert(in_training(kSmolLm, 32, 2048)), wanted);
  expect_on_hopper(but_convert(in_training(kLlama1b, 8, 2048)), wanted);
}

TEST_F(TunedPath, TrainsLlamaInFp8) {
  expect_on_hopper(
      in_training(kLlama1b, 8, 2048, true),
      testing::IsSupersetOf({"fp8_matmul_swiglu=hopper", "fp8_matmul_swiglu_backward=hopper",
                             "fp8_layernorm=staged", "fp8_layernorm_backward=staged",
                             "fp8_head=hopper"}));
}

TEST_F(TunedPath, TrainsAdapters) {
  for (const bool fp8 : {false, true}) {
    const Choices found = in_training(kLlama1b, 8, 2048, fp8, 16);
    EXPECT_THAT(found, testing::Contains("adapter_backward=one_pass"));
    EXPECT_EQ(found.contains("adapter_forward=one_pass"), fp8);
    expect_on_hopper(
        found, testing::Contains(fp8 ? "fp8_adapted_matmul=hopper" : "adapted_matmul=hopper"));
  }
}

TEST_F(TunedPath, Decodes) {
  for (const std::string_view model : {"d12", "d48"})
    expect_on_hopper(in_decoding(model, 1), Choices({"encoder=packed", "decode_model=hopper"}));
  expect_on_hopper(in_decoding("d12", 8), Choices({"encoder=packed", "decode_model=hopper_batch"}));
  const Choices by_layer{"encoder=packed", "decode_matmul=staged", "paged_decode_attention=mma"};
  expect_on_hopper(in_decoding("d48", 8), by_layer);
  expect_on_hopper(in_decoding(kLlama1b, 1), by_layer);
}

}  // namespace

}  // namespace kiln::test
