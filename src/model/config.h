#pragma once

#include <optional>
#include <string>

#include "core/gpt2_vocab.h"
#include "model/families/family.h"
#include "model/lora_config.h"

namespace kiln {

/// The sizes and switches of a model. With only the first five given, it is GPT-2.
struct Config {
  static constexpr int64_t kMostLayers = 1024;

  int64_t layers = 0;
  int64_t heads = 0;
  int64_t channels = 0;
  int64_t context = 0;
  int64_t vocab = 0;
  const Family* family = &kGpt2Family;
  int64_t kv_heads = heads;
  int64_t head_size = heads > 0 ? channels / heads : 0;
  /// A gated MLP has three matrices instead of two, so two thirds of the width cost the same.
  int64_t mlp = is_gated(family->block.activation) ? round_up(8 * channels / 3, 64) : 4 * channels;
  int64_t window = 0;              ///< The most keys that a query sees; 0 for no limit.
  int64_t first_window_layer = 0;  ///< The layers before this one have no window.
  bool tied = true;                ///< The output head is the token embedding.
  bool qkv_bias = family->block.qkv_bias;
  bool proj_bias = family->block.proj_bias;
  bool mlp_bias = family->block.mlp_bias;
  double norm_epsilon = 1e-5;
  double initial_deviation = 0.02;  ///< Of fresh weights.
  RopeConfig rope{};
  /// Every so many layers, one has no window; 0 for none.
  int64_t window_interval = family->block.window_interval;
  /// Every so many layers, one has no RoPE; 0 for none.
  int64_t no_rope_interval = family->block.no_rope_interval;
  /// Unless it is 0, the layers with a window have plain RoPE of this base in the place of `rope`.
  double window_rope_theta = 0;
  double embedding_scale = 1;
  double attention_scale = 0;  ///< Of the scores; 0 for 1/√head_size.
  double branch_scale = 1;     ///< Of all that a layer adds to the residual stream.
  double logit_divisor = 1;
  /// Every so many layers, one has attention. The others have Gated DeltaNet; with 0, all do.
  int64_t attention_interval = 1;
  DeltaShape delta{};
  // The layers with no window may have other heads; 0 means the same as the rest.
  int64_t global_head_size = 0;
  int64_t global_kv_heads = 0;
  bool keys_as_values = false;  ///< The layers with no window have no matrix for values.
  /// So many last layers take keys and values from the last layer of their kind before them.
  int64_t shared_kv_layers = 0;
  bool double_shared_mlp = false;  ///< The MLPs of those layers are twice as wide.
  int64_t layer_input_size = 0;    ///< Of each layer's own embedding of a token; 0 for none.
  double logit_cap = 0;            ///< Logits become cap · tanh(logit / cap); 0 for no cap.
  int64_t experts = 0;             ///< In each layer that has them; 0 for a dense model.
  int64_t active_experts = 0;      ///< For each token.
  int64_t expert_width = 0;        ///< 0 means `mlp`.
  /// From `first_expert_layer` on, every so many layers have experts. The others have an MLP.
  int64_t expert_interval = 1;
  int64_t first_expert_layer = 0;
  bool renormalise_gates = true;  ///< A token's gates add up to 1.
  double expert_limit =
      0;  ///< Of the inputs to gpt-oss's activation; 0 for the family's usual one.
  double balance_weight = 0;  ///< Of the loss that keeps the experts evenly used.

  // The members below are no part of a shape.
  LoraConfig lora{};
  bool multimodal = false;  ///< It is stored as the text model within one that has other towers.
  /// If it is set, the other layers' parameters are left out, for a reader that holds one at a
  /// time.
  std::optional<int64_t> lone_layer{};

  [[nodiscard]] LayerSpec layer(int64_t index) const;
  /// The layers that have parameters: all, or `lone_layer`.
  [[nodiscard]] Span present_layers() const {
    return lone_layer ? Span{*lone_layer, 1} : Span{0, layers};
  }
  /// Whether some layer remembers a sequence in a state, which cannot go back to an earlier token.
  [[nodiscard]] bool is_recurrent() const { return attention_interval != 1; }
  [[nodiscard]] bool learned_positions() const { return family->block.learned_positions; }
  /// The elements that the caches of all layers hold for each token.
  [[nodiscard]] int64_t cached_per_token() const;

  [[nodiscard]] Config without_lora() const {
    Config base = *this;
    base.lora = {};
    return base;
  }
  /// Whether all but the first five sizes are GPT-2's, which is all that llm.c's files can hold.
  [[nodiscard]] bool is_plain_gpt2() const;
  /// Rows of the token embedding in memory. The padding is zero and keeps the matmuls aligned.
  [[nodiscard]] int64_t padded_vocab() const { return round_up(vocab, 128); }
  /// Without padding and constants.
  [[nodiscard]] int64_t parameter_count() const;
  [[nodiscard]] int64_t trainable_count() const;
  /// The parameters that are only looked up, so that a token costs no matmul with them.
  [[nodiscard]] int64_t lookup_count() const;
  /// The parameters of experts that none of so many tokens picks, if they pick at random.
  [[nodiscard]] double idle_count(int64_t tokens) const;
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
