// Mistral: Llama with a sliding window in all layers.

#include "model/families/config_json.h"
#include "model/families/rope_json.h"

namespace kiln {
namespace {

Config read_config(const ConfigFields& f, const Family& family) {
  Config c = read_sizes(f, family, {.context = 131072, .kv_heads = 8, .mlp = 14336});
  c.rope = read_rope(f, c.context);
  c.window = f.whole_or_null("sliding_window", 4096);
  require_layer_types(f, c);
  return c;
}

void write_config(const Config& c, Json& json) {
  write_sizes(c, json);
  write_rope(c.rope, json);
  json["sliding_window"] = c.window > 0 ? Json(c.window) : Json();
}

constexpr Family kFamily{
    .name = "mistral",
    .read = read_config,
    .write = write_config,
    .hf = {.model_class = "MistralForCausalLM"},
    .gguf = {.architecture = "llama", .interleaved_rope = true, .has_rope_divisors = true}};

const Registration<const Family*> kFamilies([] { return std::vector{&kFamily}; });

}  // namespace
}  // namespace kiln
