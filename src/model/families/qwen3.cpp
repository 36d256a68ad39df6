// Qwen3: Llama with an RMSNorm on each query and key head, and a window from some layer on.

#include "model/families/config_json.h"
#include "model/families/rope_json.h"

namespace kiln {
namespace {

Config read_config(const ConfigFields& f, const Family& family) {
  Config c = read_sizes(
      f, family,
      {.context = 32768, .vocab = 151936, .kv_heads = 32, .head_size = 128, .mlp = 22016});
  c.qkv_bias = c.proj_bias = f.flag("attention_bias", false);
  c.rope = read_rope(f, c.context);
  read_qwen_window(f, c);
  return c;
}

void write_config(const Config& c, Json& json) {
  write_sizes(c, json);
  write_rope(c.rope, json);
  write_qwen_window(c, json);
  json["attention_bias"] = c.qkv_bias;
}

std::string_view unsupported_in_gguf(const Config& c) { return c.qkv_bias ? "biases" : ""; }

constexpr Family kFamily{.name = "qwen3",
                         .block = {.qk_norm = QkNormKind::kEachHead},
                         .read = read_config,
                         .write = write_config,
                         .hf = {.model_class = "Qwen3ForCausalLM"},
                         .gguf = {.architecture = "qwen3", .unsupported = unsupported_in_gguf}};

const Registration<const Family*> kFamilies([] { return std::vector{&kFamily}; });

}  // namespace
}  // namespace kiln
