// Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and a window from some layer on.

#include "model/families/config_json.h"
#include "model/families/rope_json.h"

namespace kiln {
namespace {

Config read_config(const ConfigFields& f, const Family& family) {
  Config c =
      read_sizes(f, family, {.context = 32768, .vocab = 151936, .kv_heads = 32, .mlp = 22016});
  c.rope = read_rope(f, c.context);
  read_qwen_window(f, c);
  return c;
}

void write_config(const Config& c, Json& json) {
  write_sizes(c, json);
  write_rope(c.rope, json);
  write_qwen_window(c, json);
}

std::string_view unsupported_in_gguf(const Config& c) {
  return c.heads * c.head_size != c.channels ? "a head size of its own" : "";
}

constexpr Family kFamily{.name = "qwen2",
                         .block = {.qkv_bias = true},
                         .read = read_config,
                         .write = write_config,
                         .hf = {.model_class = "Qwen2ForCausalLM"},
                         .gguf = {.architecture = "qwen2", .unsupported = unsupported_in_gguf}};

const Registration<const Family*> kFamilies([] { return std::vector{&kFamily}; });

}  // namespace
}  // namespace kiln
