// SmolLM3: Llama with no RoPE in every fourth layer.

#include "model/families/config_json.h"
#include "model/families/rope_json.h"

namespace kiln {
namespace {

constexpr int64_t kNoRopeInterval = 4;

/// Despite the field's name, 1 in `no_rope_layers` means that the layer has RoPE.
Json rope_marks(const Config& c) {
  Json marks = Json::array();
  for (int64_t layer = 0; layer < c.layers; ++layer)
    marks.push_back(c.layer(layer).attention.rope ? 1 : 0);
  return marks;
}

Config read_config(const ConfigFields& f, const Family& family) {
  Config c = read_sizes(f, family,
                        {.layers = 36,
                         .heads = 16,
                         .channels = 2048,
                         .context = 32768,
                         .vocab = 128256,
                         .kv_heads = 4,
                         .tied = true});
  c.qkv_bias = c.proj_bias = f.flag("attention_bias", false);
  c.mlp_bias = f.flag("mlp_bias", false);
  c.rope = read_rope(f, c.context, 2e6);
  c.no_rope_interval =
      interval_in(f, "no_rope_layers", 0, f.whole("no_rope_layer_interval", kNoRopeInterval));
  if (f.has("no_rope_layers") && c.layers <= Config::kMostLayers &&
      f.json()["no_rope_layers"] != ParsedJson(rope_marks(c)))
    f.refuse("no_rope_layers", "and kiln leaves RoPE out only at a fixed interval");
  f.require("use_sliding_window", {false});
  require_layer_types(f, c);
  return c;
}

void write_config(const Config& c, Json& json) {
  write_sizes(c, json);
  write_rope(c.rope, json);
  json["attention_bias"] = c.qkv_bias;
  json["mlp_bias"] = c.mlp_bias;
  json["no_rope_layers"] = rope_marks(c);
  if (c.no_rope_interval > 0) json["no_rope_layer_interval"] = c.no_rope_interval;
}

std::string_view unsupported_in_gguf(const Config& c) {
  if (c.qkv_bias || c.mlp_bias) return "biases";
  return c.no_rope_interval != kNoRopeInterval ? "other layers without RoPE than every fourth" : "";
}

constexpr Family kFamily{
    .name = "smollm3",
    .block = {.no_rope_interval = kNoRopeInterval},
    .read = read_config,
    .write = write_config,
    .hf = {.model_class = "SmolLM3ForCausalLM"},
    .gguf = {
        .architecture = "smollm3", .interleaved_rope = true, .unsupported = unsupported_in_gguf}};

const Registration<const Family*> kFamilies([] { return std::vector{&kFamily}; });

}  // namespace
}  // namespace kiln
