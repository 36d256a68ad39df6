#include "formats/gguf/metadata.h"
#include <algorithm>
#include <cmath>
#include "core/check.h"
#include "system/log.h"

namespace kiln::gguf {
namespace {

constexpr const char* kMlp = "feed_forward_length";
constexpr const char* kKvHeads = "attention.head_count_kv";
constexpr const char* kPattern = "attention.sliding_window_pattern";
constexpr const char* kWindowTheta = "rope.freq_base_swa";
constexpr const char* kWindowHeadSize = "attention.key_length_swa";
constexpr const char* kSharedLayers = "attention.shared_kv_layers";
constexpr const char* kLayerInput = "embedding_length_per_layer_input";

/// Calls `visit` with the key of each size, after the architecture's name, and with its member.
template <class SomeConfig, class Visit>
void for_each_size(SomeConfig& config, const Visit& visit) {
  visit("block_count", config.layers);
  visit("context_length", config.context);
  visit("embedding_length", config.channels);
  visit(kMlp, config.mlp);
  visit("vocab_size", config.vocab);
  visit("attention.head_count", config.heads);
  visit(kKvHeads, config.kv_heads);
  visit("attention.key_length", config.head_size);
  visit("attention.value_length", config.head_size);
}

template <class SomeConfig, class Visit>
void for_each_delta_size(SomeConfig& config, const Visit& visit) {
  visit("full_attention_interval", config.attention_interval);
  visit("ssm.group_count", config.delta.key_heads);
  visit("ssm.time_step_rank", config.delta.value_heads);
  visit("ssm.state_size", config.delta.key_size);
  visit("ssm.state_size", config.delta.value_size);
}

template <class SomeConfig, class Visit>
void for_each_expert_size(SomeConfig& config, const Visit& visit) {
  visit("expert_count", config.experts);
  visit("expert_used_count", config.active_experts);
  visit("expert_feed_forward_length", config.expert_width > 0 ? config.expert_width : config.mlp);
}

std::string key_of(const Config& config, std::string_view name) {
  return fmt::format("{}.{}", config.family->gguf.architecture, name);
}

std::string epsilon_key(const Config& config) {
  return key_of(config, config.family->block.rms_norm ? "attention.layer_norm_rms_epsilon"
                                                      : "attention.layer_norm_epsilon");
}

/// The rest of YaRN, as llama.cpp derives it from the factor.
RopeConfig with_usual_yarn(RopeConfig rope) {
  rope.fast_turns = 32;
  rope.slow_turns = 1;
  rope.truncate = true;
  rope.attention_factor = 1 + 0.1 * std::log(std::max(rope.factor, 1.0));
  return rope;
}

/// What the model has that llama.cpp's block for its family lacks, if anything.
std::string_view unsupported_part(const Config& c) {
  const GgufLayout& layout = c.family->gguf;
  if (layout.unsupported != nullptr && !layout.unsupported(c).empty()) return layout.unsupported(c);
  if (c.rope.scaling == RopeScaling::kLlama3 && !layout.has_rope_divisors)
    return "llama3's scaling of RoPE";
  if (c.rope.scaling == RopeScaling::kProportional && !layout.has_rope_divisors)
    return "proportional RoPE";
  if (c.rope.scaling == RopeScaling::kYarn && c.rope != with_usual_yarn(c.rope))
    return "YaRN with its own beta_fast, beta_slow, truncate or attention_factor";
  return "";
}

RopeConfig stored_rope(const Reader& file, const Config& config) {
  const int64_t turned = file.get<uint32_t>(key_of(config, "rope.dimension_count"));
  // Half an element more keeps the product with the head's size from being rounded down.
  RopeConfig rope{.theta = file.get<float>(key_of(config, "rope.freq_base")),
                  .fraction = (static_cast<double>(turned) + 0.5) /
                              static_cast<double>(global_head_size(config))};
  for (const char* name : {kRopeDivisors, kLongRopeDivisors[0]}) {
    if (!file.contains(name)) continue;
    const Tensor divisors = file.read(name, {turned / 2});
    rope.divisors.assign(divisors.as<float>(), divisors.as<float>() + divisors.size());
  }
  if (const auto factor = file.get<float>(key_of(config, "rope.scaling.attn_factor")); factor > 0)
    rope.attention_factor = factor;
  const auto type = file.get<std::string>(key_of(config, "rope.scaling.type"));
  if (type.empty()) return rope;
  rope.factor = file.get<float>(key_of(config, "rope.scaling.factor"));
  rope.original_context =
      file.get<uint32_t>(key_of(config, "rope.scaling.original_context_length"));
  rope.scaling = type == "yarn" ? RopeScaling::kYarn : RopeScaling::kLinear;
  return type == "yarn" ? with_usual_yarn(rope) : rope;
}

/// A value for each layer.
template <class ValueOf>
std::vector<int32_t> by_layer(const Config& config, const ValueOf& value_of) {
  std::vector<int32_t> values(config.layers);
  for (int64_t layer = 0; layer < config.layers; ++layer)
    values[layer] = static_cast<int32_t>(value_of(config.layer(layer)));
  return values;
}

class KeyWriter {
 public:
  KeyWriter(const Config& config, Metadata& metadata) : c_(config), metadata_(metadata) {}

  void size(std::string_view name, int64_t value) { set(name, static_cast<uint32_t>(value)); }
  void number(std::string_view name, double value) { set(name, static_cast<float>(value)); }

  void add_rope() {
    const RopeConfig& rope = c_.rope;
    size("rope.dimension_count", rope.turned(global_head_size(c_)));
    number("rope.freq_base", rope.theta);
    if (rope.scaling == RopeScaling::kLinear || rope.scaling == RopeScaling::kYarn) {
      set("rope.scaling.type",
          std::string(kRopeScalingNames.at(static_cast<std::size_t>(rope.scaling))));
      number("rope.scaling.factor", rope.factor);
    }
    if (rope.scaling == RopeScaling::kLongRope)
      number("rope.scaling.attn_factor", rope.attention_factor);
    if (rope.scaling == RopeScaling::kYarn || rope.scaling == RopeScaling::kLongRope)
      size("rope.scaling.original_context_length", rope.original_context);
  }

  void add_delta_net() {
    size("ssm.conv_kernel", DeltaShape::kTaps);
    size("ssm.inner_size", c_.delta.value_width());
    for_each_delta_size(c_, [this](std::string_view name, int64_t value) { size(name, value); });
    // These spread the pairs over an image's three axes. Text has the same position on all three.
    set("rope.dimension_sections", std::vector<int32_t>{11, 11, 10, 0});
  }

  /// Where layers differ, the plain keys are those of the layers with no window.
  void add_layer_sizes() {
    for (const char* name : {"attention.key_length", "attention.value_length"})
      size(name, c_.global_head_size);
    for (const char* name :
         {kWindowHeadSize, "attention.value_length_swa", "rope.dimension_count_swa"})
      size(name, c_.head_size);
    set(kPattern,
        by_layer(c_, [](const LayerSpec& spec) { return spec.attention.shape.window > 0; }));
    set(kKvHeads,
        by_layer(c_, [](const LayerSpec& spec) { return spec.attention.shape.kv_heads; }));
    set(kMlp, by_layer(c_, [](const LayerSpec& spec) { return spec.mlp.width; }));
    size(kSharedLayers, c_.shared_kv_layers);
    size(kLayerInput, c_.layer_input_size);
  }

 private:
  void set(std::string_view name, Value value) { metadata_[key_of(c_, name)] = std::move(value); }

  const Config& c_;
  Metadata& metadata_;
};

/// The reverse of `add_layer_sizes`.
void read_layer_sizes(const Reader& file, Config& c) {
  const auto list = [&](const char* name) {
    return file.get<std::vector<int32_t>>(key_of(c, name));
  };
  const std::vector<int32_t> windows = list(kPattern);
  c.window_interval = std::ranges::find(windows, 0) - windows.begin() + 1;
  c.global_head_size = std::exchange(c.head_size, file.get<uint32_t>(key_of(c, kWindowHeadSize)));
  c.kv_heads = list(kKvHeads).front();
  c.global_kv_heads = list(kKvHeads).back();
  c.mlp = list(kMlp).front();
  c.double_shared_mlp = list(kMlp).back() != c.mlp;
  c.shared_kv_layers = file.get<uint32_t>(key_of(c, kSharedLayers));
  c.layer_input_size = file.get<uint32_t>(key_of(c, kLayerInput));
  c.keys_as_values = !file.contains(fmt::format("blk.{}.attn_v.weight", c.window_interval - 1));
}

}  // namespace

Config exported_config(const Config& config) {
  Config exported = config;
  if (config.family->gguf.rounds_yarn && !std::exchange(exported.rope.truncate, true))
    notice_once(
        "llama.cpp rounds the ends of YaRN's ramp to whole pairs, which this model's config does "
        "not");
  if (const std::string_view part = unsupported_part(exported); !part.empty()) {
    reject("--to gguf: llama.cpp cannot run {} with {}", config.family->name, part);
  }
  if (config.window > 0 && config.window < config.context && !config.family->gguf.has_window) {
    exported.context = config.window;
    notice_once(
        fmt::format("llama.cpp has no sliding window for this family, so the file's context is the "
                    "window's {} tokens",
                    config.window));
  }
  return exported;
}

Metadata metadata_of(const Config& config, Dtype dtype) {
  const GgufLayout& layout = config.family->gguf;
  Metadata metadata{{"general.architecture", std::string(layout.architecture)},
                    {"general.file_type", kFileTypes.at(static_cast<std::size_t>(dtype))},
                    {"general.quantization_version", 2U},
                    {epsilon_key(config), static_cast<float>(config.norm_epsilon)}};
  KeyWriter keys(config, metadata);
  for_each_size(config, [&](std::string_view name, int64_t size) { keys.size(name, size); });
  for (const auto& [key, member] : layout.numbers) keys.number(key, config.*member);
  if (layout.has_window && config.window > 0) keys.size("attention.sliding_window", config.window);
  if (layout.has_window_pattern) {
    keys.size(kPattern, config.window_interval);
    keys.number(kWindowTheta, config.window_rope_theta);
  }
  if (!config.learned_positions()) keys.add_rope();
  if (config.delta.key_heads > 0) keys.add_delta_net();
  if (config.global_head_size > 0) keys.add_layer_sizes();
  if (config.experts > 0)
    for_each_expert_size(config,
                         [&](std::string_view name, int64_t size) { keys.size(name, size); });
  if (config.family->block.shared_mlp == SharedMlp::kGated)
    keys.size("expert_shared_feed_forward_length", config.mlp);
  return metadata;
}

Config stored_config(const Reader& file) {
  const auto architecture = file.get<std::string>("general.architecture");
  const auto family = std::ranges::find(all_families(), architecture,
                                        [](const Family* each) { return each->gguf.architecture; });
  if (family == all_families().end()) fail("the file has the architecture {}", architecture);
  const GgufLayout& layout = (*family)->gguf;
  Config config{.family = *family};
  const auto has = [&](const char* name) { return file.metadata().contains(key_of(config, name)); };
  // A size that is a list, with one for each layer, is left for `read_layer_sizes`.
  const auto read_size = [&](std::string_view name, int64_t& size) {
    if (const auto* one = std::get_if<uint32_t>(&file.metadata().at(key_of(config, name))))
      size = *one;
  };
  for_each_size(config, read_size);
  if (has("ssm.conv_kernel")) for_each_delta_size(config, read_size);
  if (layout.has_window_pattern) read_size(kPattern, config.window_interval);
  if (has(kWindowHeadSize)) read_layer_sizes(file, config);
  if (has("expert_count")) {
    config.expert_width = config.mlp;  // Then the key's width has a member of its own.
    for_each_expert_size(config, read_size);
  }
  config.norm_epsilon = file.get<float>(epsilon_key(config));
  config.tied = !file.contains("output.weight");
  config.qkv_bias = file.contains("blk.0.attn_qkv.bias") || file.contains("blk.0.attn_q.bias");
  config.proj_bias = file.contains("blk.0.attn_output.bias");
  config.mlp_bias = file.contains("blk.0.ffn_up.bias");
  for (const auto& [key, member] : layout.numbers)
    config.*member = file.get<float>(key_of(config, key));
  if (!config.learned_positions()) config.rope = stored_rope(file, config);
  // llama.cpp does not scale RoPE in the layers that have a window.
  config.window = file.get<uint32_t>(key_of(config, "attention.sliding_window"));
  config.window_rope_theta =
      has(kWindowTheta) ? file.get<float>(key_of(config, kWindowTheta)) : config.rope.theta;
  if (layout.built_in != nullptr) layout.built_in(config);
  return config;
}

}  // namespace kiln::gguf
