#include "model/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/check.h"
#include "core/parse.h"
#include "model/parameter_table.h"
#include "model/presets.h"

namespace kiln {
namespace {

template <class Number>
struct Range {
  Number low, high;
};

/// The fields that the defaults of all others follow from. The limits are far above any real model,
/// and low enough that no size overflows.
template <class AnyConfig, class Visit>
void for_each_main_field(AnyConfig& c, const Visit& visit) {
  using Whole = Range<int64_t>;
  visit("layers", c.layers, Whole{1, 1024});
  visit("heads", c.heads, Whole{1, 1024});
  visit("channels", c.channels, Whole{1, 65536});
  visit("context", c.context, Whole{1, 1 << 24});
  visit("vocab", c.vocab, Whole{1, 1 << 24});
  visit("arch", c.arch, kArchitectureNames);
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
}

template <class Number>
std::string text_of(Number value, Range<Number> /*range*/) {
  return fmt::format("{}", value);
}
template <class Choice, std::size_t Count>
std::string text_of(Choice value, const std::array<std::string_view, Count>& names) {
  return std::string(names.at(static_cast<std::size_t>(value)));
}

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
  return {c.layers, c.heads, c.channels, c.context, c.vocab, c.arch};
}

/// What the family's config.json could not say of this model, or nothing.
std::string_view foreign_to_family(const Config& c) {
  const Config usual = with_defaults(c);
  const bool is_gpt2 = c.arch == Architecture::kGpt2;
  const bool is_llama = c.arch == Architecture::kLlama;
  if (is_gpt2 && c.kv_heads != c.heads) return "kv_heads of its own";
  if (is_gpt2 && c.head_size != usual.head_size) return "a head_size of its own";
  if (is_gpt2 && c.rope != usual.rope) return "rotary positions";
  if ((is_gpt2 || is_llama) && c.window > 0) return "a window";
  if (c.first_window_layer > 0 && (c.window == 0 || c.arch == Architecture::kMistral))
    return "this first_window_layer";
  const bool attention_biases_fit =
      is_llama || c.arch == Architecture::kQwen3
          ? c.qkv_bias == c.proj_bias
          : c.qkv_bias == usual.qkv_bias && c.proj_bias == usual.proj_bias;
  return attention_biases_fit && (is_llama || c.mlp_bias == usual.mlp_bias) ? "" : "these biases";
}

/// Why the settings of rotary positions do not fit together, or nothing.
std::string_view fault_in(const RopeConfig& rope) {
  const RopeConfig plain;
  const bool has_ramp = rope.scaling == RopeScaling::kLlama3 || rope.scaling == RopeScaling::kYarn;
  if (has_ramp && (rope.original_context == 0 || rope.fast_turns <= rope.slow_turns))
    return "needs rope_original_context, and rope_fast_turns above rope_slow_turns";
  const bool uses_factor = rope.factor != plain.factor;
  const bool uses_ramp = rope.original_context > 0 || rope.slow_turns != plain.slow_turns ||
                         rope.fast_turns != plain.fast_turns;
  const bool uses_yarn = !rope.truncate || rope.attention_factor != plain.attention_factor;
  const bool has_unused = (uses_factor && rope.scaling == RopeScaling::kNone) ||
                          (uses_ramp && !has_ramp) ||
                          (uses_yarn && rope.scaling != RopeScaling::kYarn);
  return has_unused ? "has no use for some of the other rope_ fields" : "";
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

int64_t Config::parameter_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : ParameterTable(*this).parameters)
    count += parameter.shape.size();
  return count;
}

int64_t Config::trainable_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : ParameterTable(*this).parameters)
    count += parameter.trainable ? parameter.shape.size() : 0;
  return count;
}

int64_t Config::lookup_count() const {
  return ((rotary() ? 0 : context) + (tied ? 0 : vocab)) * channels;
}

double Config::training_flops_per_token(int64_t seq) const {
  // GPT-2's position embedding is counted, as llm.c counts it, so that the figures compare.
  int64_t products = parameter_count() - (tied ? 0 : vocab * channels);
  for (int64_t layer = 0; layer < layers; ++layer) {
    // A query meets seq/2 keys on average, in two matmuls. A window cuts off the farthest.
    const int64_t beyond =
        window > 0 && layer >= first_window_layer ? std::max<int64_t>(seq - window, 0) : 0;
    products += heads * head_size * (seq - beyond * beyond / seq);
  }
  const int64_t frozen = parameter_count() - trainable_count() -
                         (lora && !lora.trains_embeddings && !tied ? vocab * channels : 0);
  return 6 * static_cast<double>(products) - 2 * static_cast<double>(frozen);
}

void Config::validate(std::string_view source) const {
  const auto check = [&](std::string_view name, auto value, const auto& range) {
    if constexpr (requires { range.low; }) {
      if (!(value >= range.low && value <= range.high))
        reject("{}: {} is {}, expected {} to {}", source, name, value, range.low, range.high);
    }
  };
  for_each_main_field(*this, check);
  // Transformers asks this of these two families, whatever their head size.
  if ((arch == Architecture::kGpt2 || arch == Architecture::kLlama) && channels % heads != 0)
    reject("{}: {} heads do not divide {} channels", source, heads, channels);
  for_each_other_field(*this, check);
  if (heads % kv_heads != 0)
    reject("{}: {} kv_heads do not divide {} heads", source, kv_heads, heads);
  if (rotary() && head_size % 2 != 0)
    reject("{}: head_size is {}, and rotary positions need an even one", source, head_size);
  if (const std::string_view what = foreign_to_family(*this); !what.empty())
    reject("{}: {} cannot have {}", source, text_of(arch, kArchitectureNames), what);
  if (const std::string_view fault = fault_in(rope); !fault.empty())
    reject("{}: rope_scaling={} {}", source, text_of(rope.scaling, kRopeScalingNames), fault);
}

std::string to_string(const Config& config) {
  const auto items_of = [](const Config& c) {
    std::vector<std::string> items;
    const auto add = [&](std::string_view name, auto value, const auto& range) {
      items.push_back(fmt::format("{}={}", name, text_of(value, range)));
    };
    for_each_main_field(c, add);
    for_each_other_field(c, add);
    return items;
  };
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
