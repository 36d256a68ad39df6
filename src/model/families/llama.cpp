// Llama, and the many models that are stored as one: RMSNorm, RoPE and SwiGLU.

#include "model/families/config_json.h"
#include "model/families/rope_json.h"

namespace kiln {
namespace {

Config read_config(const ConfigFields& f, const Family& family) {
  Config c = read_sizes(f, family, {});
  c.qkv_bias = c.proj_bias = f.flag("attention_bias", false);
  c.mlp_bias = f.flag("mlp_bias", false);
  c.rope = read_rope(f, c.context);
  require_heads_divide_channels(f, c);
  require_layer_types(f, c);
  return c;
}

void write_config(const Config& c, Json& json) {
  write_sizes(c, json);
  write_rope(c.rope, json);
  json["attention_bias"] = c.qkv_bias;
  json["mlp_bias"] = c.mlp_bias;
}

constexpr Family kFamily{
    .name = "llama",
    .read = read_config,
    .write = write_config,
    .hf = {.model_class = "LlamaForCausalLM"},
    .gguf = {.architecture = "llama", .interleaved_rope = true, .has_rope_divisors = true}};

const Registration<const Family*> kFamilies([] { return std::vector{&kFamily}; });

}  // namespace
}  // namespace kiln
