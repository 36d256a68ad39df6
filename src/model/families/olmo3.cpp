// OLMo 3: a norm follows each branch and none precedes it, and the norms of Q and K span all heads.
// Three layers in four have a window, and RoPE is scaled only in the others.

#include "model/families/config_json.h"
#include "model/families/rope_json.h"

namespace kiln {
namespace {

constexpr int64_t kWindowInterval = 4;
constexpr double kTheta = 5e5;

Config read_config(const ConfigFields& f, const Family& family) {
  Config c = read_sizes(f, family, {.vocab = 50304, .norm_epsilon = 1e-5});
  c.qkv_bias = c.proj_bias = f.flag("attention_bias", false);
  c.window = f.whole_or_null("sliding_window", 4096);
  if (c.window > 0)
    c.window_interval = interval_in(f, "layer_types", "full_attention", kWindowInterval);
  require_layer_types(f, c);
  read_ropes_by_type(f, kTheta, "rope_theta", kTheta, c);
  return c;
}

void write_config(const Config& c, Json& json) {
  write_sizes(c, json);
  write_rope(c.rope, json);
  json["rope_parameters"] = ropes_by_type(c);
  json["attention_bias"] = c.qkv_bias;
  json["sliding_window"] = c.window > 0 ? Json(c.window) : Json();
  json["layer_types"] = layer_types(c);
}

std::string_view unsupported_in_gguf(const Config& c) {
  if (c.qkv_bias) return "biases";
  if (c.heads * c.head_size != c.channels) return "a head size of its own";
  if (c.window == 0) return "";
  if (c.window_interval != kWindowInterval)
    return "other layers without a window than every fourth";
  const bool has_plain_rope = c.layer(0).attention.rope == RopeConfig{c.rope.theta};
  return has_plain_rope ? "" : "this RoPE in its layers with a window";
}

constexpr Family kFamily{
    .name = "olmo3",
    .block = {.norm_place = NormPlace::kAfter,
              .qk_norm = QkNormKind::kAllHeads,
              .window_interval = kWindowInterval},
    .read = read_config,
    .write = write_config,
    .hf = {.model_class = "Olmo3ForCausalLM"},
    .gguf = {.architecture = "olmo2", .has_window = true, .unsupported = unsupported_in_gguf}};

const Registration<const Family*> kFamilies([] { return std::vector{&kFamily}; });

}  // namespace
}  // namespace kiln
