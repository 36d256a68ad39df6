#include "model/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "core/check.h"
#include "core/parse.h"
#include "model/families/config_json.h"
#include "model/presets.h"
#include "ops/routing.h"

namespace kiln {
namespace {

template <class Number>
struct Range {
  Number low, high;
};

struct AnyFamily {};

/// The fields that the defaults of all others follow from. The limits are far above any real model,
/// and low enough that no size overflows.
template <class AnyConfig, class Visit>
void for_each_main_field(AnyConfig& c, const Visit& visit) {
  using Whole = Range<int64_t>;
  visit("layers", c.layers, Whole{1, Config::kMostLayers});
  visit("heads", c.heads, Whole{1, 1024});
  visit("channels", c.channels, Whole{1, 65536});
  visit("context", c.context, Whole{1, 1 << 24});
  visit("vocab", c.vocab, Whole{1, 1 << 24});
  visit("arch", c.family, AnyFamily{});
}

template <class AnyConfig, class Visit>
void for_each_other_field(AnyConfig& c, const Visit& visit) {
  using Whole = Range<int64_t>;
  using Real = Range<double>;
  constexpr std::array<std::string_view, 2> kBooleans{"false", "true"};
  visit("kv_heads", c.kv_heads, Whole{1, 1024});
  visit("head_size", c.head_size, Whole{1, 65536});
  visit("mlp", c.mlp, Whole{1, 1 << 20});
  visit("window", c.window, Whole{0, 1 << 30});
  visit("first_window_layer", c.first_window_layer, Whole{0, 1024});
  visit("tied", c.tied, kBooleans);
  visit("qkv_bias", c.qkv_bias, kBooleans);
  visit("proj_bias", c.proj_bias, kBooleans);
  visit("mlp_bias", c.mlp_bias, kBooleans);
  visit("norm_epsilon", c.norm_epsilon, Real{1e-30, 1});
  visit("initial_deviation", c.initial_deviation, Real{1e-30, 1});
  visit("rope_theta", c.rope.theta, Real{2, 1e30});
  visit("rope_scaling", c.rope.scaling, kRopeScalingNames);
  visit("rope_factor", c.rope.factor, Real{1e-3, 1e6});
  visit("rope_original_context", c.rope.original_context, Whole{0, 1 << 24});
  visit("rope_slow_turns", c.rope.slow_turns, Real{1e-6, 1e6});
  visit("rope_fast_turns", c.rope.fast_turns, Real{1e-6, 1e6});
  visit("rope_truncate", c.rope.truncate, kBooleans);
  visit("rope_attention_factor", c.rope.attention_factor, Real{1e-3, 1e3});
  visit("rope_fraction", c.rope.fraction, Real{1e-3, 1});
  visit("window_interval", c.window_interval, Whole{0, 1024});
  visit("no_rope_interval", c.no_rope_interval, Whole{0, 1024});
  visit("window_rope_theta", c.window_rope_theta, Real{0, 1e30});
  visit("embedding_scale", c.embedding_scale, Real{1e-3, 1e4});
  visit("attention_scale", c.attention_scale, Real{0, 1e3});
  visit("branch_scale", c.branch_scale, Real{1e-3, 1e3});
  visit("logit_divisor", c.logit_divisor, Real{1e-3, 1e3});
  visit("attention_interval", c.attention_interval, Whole{0, 1024});
  visit("delta_key_heads", c.delta.key_heads, Whole{0, 1024});
  visit("delta_value_heads", c.delta.value_heads, Whole{0, 1024});
  visit("delta_key_size", c.delta.key_size, Whole{0, DeltaShape::kLargestHead});
  visit("delta_value_size", c.delta.value_size, Whole{0, DeltaShape::kLargestHead});
  visit("global_head_size", c.global_head_size, Whole{0, 65536});
  visit("global_kv_heads", c.global_kv_heads, Whole{0, 1024});
  visit("keys_as_values", c.keys_as_values, kBooleans);
  visit("shared_kv_layers", c.shared_kv_layers, Whole{0, 1024});
  visit("double_shared_mlp", c.double_shared_mlp, kBooleans);
  visit("layer_input_size", c.layer_input_size, Whole{0, 4096});
  visit("logit_cap", c.logit_cap, Real{0, 1e4});
  visit("experts", c.experts, Whole{0, kMostExperts});
  visit("active_experts", c.active_experts, Whole{0, kMostPicks});
  visit("expert_width", c.expert_width, Whole{0, 1 << 20});
  visit("expert_interval", c.expert_interval, Whole{1, 1024});
  visit("first_expert_layer", c.first_expert_layer, Whole{0, 1024});
  visit("renormalise_gates", c.renormalise_gates, kBooleans);
  visit("expert_limit", c.expert_limit, Real{0, 1e4});
  visit("balance_weight", c.balance_weight, Real{0, 1e3});
}

template <class Number>
std::string text_of(Number value, Range<Number> /*range*/) {
  return fmt::format("{}", value);
}
template <class Choice, std::size_t Count>
std::string text_of(Choice value, const std::array<std::string_view, Count>& names) {
  return std::string(names.at(static_cast<std::size_t>(value)));
}

std::string text_of(const Family* family, AnyFamily /*range*/) { return std::string(family->name); }

/// The items of a shape by name. Each is taken out as it is read.
class ShapeText {
 public:
  explicit ShapeText(std::string_view spec) : spec_(spec) {
    for (std::size_t start = 0; start <= spec.size();) {
      const std::size_t end = std::min(spec.find(',', start), spec.size());
      const std::string_view item = spec.substr(start, end - start);
      items_[item.substr(0, item.find('='))] = item;
      start = end + 1;
    }
  }

  template <class Number>
  void read(std::string_view name, Number& field, Range<Number> /*range*/) {
    const std::optional<std::string_view> text = take(name);
    if (!text) return;
    const std::optional<Number> number = parse_exactly<Number>(*text);
    if (!number) {
      reject("model '{}': {} must be a {}number, not '{}'", spec_, name,
             std::is_integral_v<Number> ? "whole " : "", *text);
    }
    field = *number;
  }

  template <class Choice, std::size_t Count>
  void read(std::string_view name, Choice& field,
            const std::array<std::string_view, Count>& names) {
    const std::optional<std::string_view> text = take(name);
    if (!text) return;
    const auto found = std::ranges::find(names, *text);
    if (found == names.end())
      reject("model '{}': {} must be one of {}, not '{}'", spec_, name, fmt::join(names, ", "),
             *text);
    field = static_cast<Choice>(found - names.begin());
  }

  void read(std::string_view name, const Family*& field, AnyFamily /*range*/) {
    const std::optional<std::string_view> text = take(name);
    if (!text) return;
    field = find_family(*text);
    if (field == nullptr)
      reject("model '{}': {} must be one of {}, not '{}'", spec_, name,
             fmt::join(family_names(), ", "), *text);
  }

  void reject_the_rest() const {
    if (items_.empty()) return;
    reject("model '{}': '{}' is not one of {}=", spec_, items_.begin()->second,
           fmt::join(known_, "=, "));
  }

 private:
  std::optional<std::string_view> take(std::string_view name) {
    known_.push_back(name);
    const auto found = items_.find(name);
    if (found == items_.end() || found->second == name) return std::nullopt;
    return items_.extract(found).mapped().substr(name.size() + 1);
  }

  std::string_view spec_;
  std::map<std::string_view, std::string_view> items_;
  std::vector<std::string_view> known_;
};

Config with_defaults(const Config& c) {
  Config usual{c.layers, c.heads, c.channels, c.context, c.vocab, c.family};
  if (c.family->set_defaults != nullptr) c.family->set_defaults(usual);
  return usual;
}

/// Each field as NAME=VALUE.
std::vector<std::string> items_of(const Config& c) {
  std::vector<std::string> items;
  const auto add = [&](std::string_view name, auto value, const auto& range) {
    items.push_back(fmt::format("{}={}", name, text_of(value, range)));
  };
  for_each_main_field(c, add);
  for_each_other_field(c, add);
  return items;
}

/// Rejects a model that would be another one once it is saved in its family's config.json.
void require_family_describes(const Config& config, std::string_view source) {
  Json json = Json::object();
  write_config_json(config, json);
  const std::vector<std::string> items = items_of(config);
  const auto lost = std::ranges::mismatch(
                        items, items_of(config_from_json({ParsedJson(json), std::string(source)})))
                        .in1;
  if (lost != items.end()) reject("{}: {} cannot have {}", source, config.family->name, *lost);
}

/// Why the settings of rotary positions do not fit together, or nothing.
std::string_view fault_in(const RopeConfig& rope) {
  const RopeConfig plain;
  const bool has_ramp = rope.scaling == RopeScaling::kLlama3 || rope.scaling == RopeScaling::kYarn;
  if (has_ramp && (rope.original_context == 0 || rope.fast_turns <= rope.slow_turns))
    return "needs rope_original_context, and rope_fast_turns above rope_slow_turns";
  if (rope.scaling == RopeScaling::kLongRope)
    return rope.original_context > 1 ? "" : "needs rope_original_context";
  const bool uses_factor = rope.factor != plain.factor;
  const bool uses_ramp = rope.original_context > 0 || rope.slow_turns != plain.slow_turns ||
                         rope.fast_turns != plain.fast_turns;
  const bool uses_yarn = !rope.truncate || rope.attention_factor != plain.attention_factor;
  const bool has_unused = (uses_factor && rope.scaling == RopeScaling::kNone) ||
                          (uses_ramp && !has_ramp) ||
                          (uses_yarn && rope.scaling != RopeScaling::kYarn);
  return has_unused ? "has no use for some of the other rope_ fields" : "";
}

void check_layer(const LayerSpec& spec, std::string_view source) {
  if (const std::optional<DeltaShape>& delta = spec.delta) {
    if (std::min({delta->key_heads, delta->value_heads, delta->key_size, delta->value_size}) == 0)
      reject("{}: layers without attention need all of the delta_ fields", source);
    if (delta->value_heads % delta->key_heads != 0)
      reject("{}: {} delta_key_heads do not divide {} delta_value_heads", source, delta->key_heads,
             delta->value_heads);
    return;
  }
  const AttentionShape& shape = spec.attention.shape;
  if (shape.heads % shape.kv_heads != 0)
    reject("{}: {} kv_heads do not divide {} heads", source, shape.kv_heads, shape.heads);
  if (spec.attention.kv_layer < 0)
    reject("{}: shared_kv_layers leaves no earlier layer {} a window to share with", source,
           shape.window > 0 ? "with" : "without");
  if (!spec.attention.rope) return;
  if (const int64_t turned = spec.attention.rope->turned(shape.head_size);
      turned == 0 || turned % 2 != 0)
    reject("{}: head_size is {}, of which {} turn, and rotary positions need an even number",
           source, shape.head_size, turned);
}

}  // namespace

bool Config::is_plain_gpt2() const {
  return *this == Config{.layers = layers,
                         .heads = heads,
                         .channels = channels,
                         .context = context,
                         .vocab = vocab,
                         .initial_deviation = initial_deviation};
}

void Config::validate(std::string_view source) const {
  const auto check = [&](std::string_view name, auto value, const auto& range) {
    if constexpr (requires { range.low; }) {
      if (!(value >= range.low && value <= range.high))
        reject("{}: {} is {}, expected {} to {}", source, name, value, range.low, range.high);
    }
  };
  for_each_main_field(*this, check);
  if (head_size == 0) reject("{}: {} heads do not divide {} channels", source, heads, channels);
  for_each_other_field(*this, check);
  if (shared_kv_layers >= layers)
    reject("{}: shared_kv_layers is {}, and there are {} layers", source, shared_kv_layers, layers);
  if (active_experts > experts || (experts > 0 && active_experts == 0))
    reject("{}: a token cannot pick {} active_experts among {} experts", source, active_experts,
           experts);
  for (int64_t index = 0; index < layers; ++index) check_layer(layer(index), source);
  if (window_rope_theta > 0 && window_rope_theta < 2)
    reject("{}: window_rope_theta is {}, expected 0 or at least 2", source, window_rope_theta);
  if (const std::string_view fault = fault_in(rope); !fault.empty())
    reject("{}: rope_scaling={} {}", source, text_of(rope.scaling, kRopeScalingNames), fault);
  require_family_describes(*this, source);
}

std::string to_string(const Config& config) {
  std::vector<std::string> usual = items_of(with_defaults(config));
  constexpr int kSizes = 5;  // These are always spelled out.
  usual.erase(usual.begin(), usual.begin() + kSizes);
  usual.front() = "arch=gpt2";
  std::vector<std::string> items = items_of(config);
  std::erase_if(items,
                [&](const std::string& item) { return std::ranges::count(usual, item) > 0; });
  return fmt::format("{}", fmt::join(items, ","));
}

std::optional<Config> parse_config(std::string_view spec, int64_t default_vocab) {
  if (const std::optional<Config> preset = gpt2_preset(spec)) return preset;
  if (const std::optional<int64_t> depth = k_preset_depth(spec))
    return k_preset(*depth, default_vocab);
  if (spec.find('=') == std::string_view::npos) return std::nullopt;
  ShapeText shape(spec);
  const auto read = [&](std::string_view name, auto& field, const auto& range) {
    shape.read(name, field, range);
  };
  Config config{.context = kPresetContext, .vocab = default_vocab};
  for_each_main_field(config, read);
  // A size beyond the limits is refused below. Until then, it must not overflow a default.
  if (config.channels > 0 && config.channels <= INT32_MAX) config = with_defaults(config);
  for_each_other_field(config, read);
  shape.reject_the_rest();
  if (config.layers == 0 || config.heads == 0 || config.channels == 0)
    reject("model '{}' needs layers=, heads= and channels=, each of at least 1", spec);
  config.validate(fmt::format("model '{}'", spec));
  return config;
}

}  // namespace kiln
