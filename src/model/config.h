#pragma once

#include <optional>
#include <string>

#include "model/lora_config.h"
#include "model/rotary.h"

namespace kiln {

inline constexpr int64_t kGpt2Vocab = 50257;

/// The family of a model. It sets the block's switches, and names the model in its files.
enum class Architecture : uint8_t { kGpt2, kLlama, kMistral, kQwen2, kQwen3 };
/// As config.json's `model_type` and a shape's `arch` spell them.
inline constexpr std::array<std::string_view, 5> kArchitectureNames{"gpt2", "llama", "mistral",
                                                                    "qwen2", "qwen3"};

/// The sizes and switches of the one transformer. With only the first five given, it is GPT-2.
struct Config {
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t channels = 0;
  int64_t context = 0;
  int64_t vocab = 0;
  Architecture arch = Architecture::kGpt2;

  int64_t kv_heads = heads;
  int64_t head_size = heads > 0 ? channels / heads : 0;
  /// A gated MLP has three matrices instead of two, so two thirds of the width cost the same.
  int64_t mlp = gated_mlp() ? round_up(8 * channels / 3, 64) : 4 * channels;
  int64_t window = 0;              ///< The most keys that a query sees; 0 for no limit.
  int64_t first_window_layer = 0;  ///< The layers before this one have no window.
  bool tied = true;                ///< The output head is the token embedding.
  bool qkv_bias = arch == Architecture::kGpt2 || arch == Architecture::kQwen2;
  bool proj_bias = arch == Architecture::kGpt2;
  bool mlp_bias = arch == Architecture::kGpt2;
  double norm_epsilon = 1e-5;
  double initial_deviation = 0.02;  ///< Of fresh weights.
  RopeConfig rope{};
  LoraConfig lora{};  ///< This is no part of a shape, nor of config.json.

  [[nodiscard]] constexpr bool rms_norm() const { return arch != Architecture::kGpt2; }
  [[nodiscard]] constexpr bool rotary() const { return arch != Architecture::kGpt2; }
  [[nodiscard]] constexpr bool gated_mlp() const { return arch != Architecture::kGpt2; }
  [[nodiscard]] constexpr bool qk_norm() const { return arch == Architecture::kQwen3; }

  [[nodiscard]] Config without_lora() const {
    Config base = *this;
    base.lora = {};
    return base;
  }
  /// Whether all but the first five sizes are GPT-2's, which is all that llm.c's files can hold.
  [[nodiscard]] bool is_plain_gpt2() const;
  /// Rows of the token embedding in memory. The padding is zero and keeps the matmuls aligned.
  [[nodiscard]] int64_t padded_vocab() const { return round_up(vocab, 128); }
  /// Without padding.
  [[nodiscard]] int64_t parameter_count() const;
  [[nodiscard]] int64_t trainable_count() const;
  /// The parameters that are only looked up, so that a token costs no matmul with them.
  [[nodiscard]] int64_t lookup_count() const;
  /// Forward and backward: 6 for each parameter in a matmul, or 4 if it is frozen, and causal
  /// attention over `seq` tokens.
  [[nodiscard]] double training_flops_per_token(int64_t seq) const;

  /// Throws an InputError, which names `source`, unless this is a model within kiln's limits that
  /// its family's config.json can describe.
  void validate(std::string_view source) const;

  bool operator==(const Config&) const = default;
};

/// In the syntax of a shape, which `parse_config` reads back. Fields at their defaults are left
/// out.
[[nodiscard]] std::string to_string(const Config& config);

/// Reads a preset (`d12`, `k12`) or a shape (`layers=2,heads=2,channels=64,context=64`). A k
/// preset, and a shape with no `vocab`, get `default_vocab`. Returns nothing for text that is
/// neither.
[[nodiscard]] std::optional<Config> parse_config(std::string_view spec, int64_t default_vocab);

}  // namespace kiln
