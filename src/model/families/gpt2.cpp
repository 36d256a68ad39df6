// GPT-2: LayerNorm, learned positions, GELU, and biases everywhere.

#include "model/families/config_json.h"

namespace kiln {
namespace {

Config read_config(const ConfigFields& f, const Family& family) {
  // These three name the same formula.
  f.require("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  f.require("scale_attn_weights", {true});
  f.require("scale_attn_by_inverse_layer_idx", {false});
  f.require("add_cross_attention", {false});
  const auto size = [&](const char* field, const char* alias, int64_t otherwise) {
    return f.whole(alias, f.whole(field, otherwise));
  };
  Config c{size("n_layer", "num_hidden_layers", 12),
           size("n_head", "num_attention_heads", 12),
           size("n_embd", "hidden_size", 768),
           size("n_positions", "max_position_embeddings", 1024),
           f.whole("vocab_size", kGpt2Vocab),
           &family};
  c.mlp = f.whole("n_inner", c.mlp);
  c.norm_epsilon = f.real("layer_norm_epsilon", c.norm_epsilon);
  c.tied = f.flag("tie_word_embeddings", true);
  require_heads_divide_channels(f, c);
  return c;
}

void write_config(const Config& c, Json& json) {
  // Transformers would give a model that has never had dropout 0.1 of it.
  if (!json.contains("n_embd") && !json.contains("hidden_size"))
    json.update(Json{{"attn_pdrop", 0.0}, {"embd_pdrop", 0.0}, {"resid_pdrop", 0.0}});
  json.update(Json{{"activation_function", "gelu_new"},
                   {"layer_norm_epsilon", c.norm_epsilon},
                   {"scale_attn_weights", true},
                   {"scale_attn_by_inverse_layer_idx", false},
                   {"add_cross_attention", false},
                   {"n_layer", c.layers},
                   {"n_head", c.heads},
                   {"n_embd", c.channels},
                   {"n_inner", c.mlp == 4 * c.channels ? Json() : Json(c.mlp)},
                   {"n_positions", c.context},
                   {"n_ctx", c.context}});
}

constexpr std::array<TensorName, 9> kNames{{
    {"wte", "wte", "token_embd"},
    {"wpe", "wpe", "position_embd"},
    {"norm1", "ln_1", "attn_norm"},
    {"qkv", "attn.c_attn", "attn_qkv"},
    {"proj", "attn.c_proj", "attn_output"},
    {"norm2", "ln_2", "ffn_norm"},
    {"up", "mlp.c_fc", "ffn_up"},
    {"down", "mlp.c_proj", "ffn_down"},
    {"final_norm", "ln_f", "output_norm"},
}};

const Registration<const Family*> kFamilies([] { return std::vector{&kGpt2Family}; });

}  // namespace

constexpr Family kGpt2Family{.name = "gpt2",
                             .block = {.rms_norm = false,
                                       .learned_positions = true,
                                       .activation = Activation::kGelu,
                                       .fused_qkv = true,
                                       .qkv_bias = true,
                                       .proj_bias = true,
                                       .mlp_bias = true},
                             .read = read_config,
                             .write = write_config,
                             .hf = {.model_class = "GPT2LMHeadModel",
                                    .body = "transformer.",
                                    .blocks = "h.",
                                    .layers_field = "n_layer",
                                    .transposed = true},
                             .gguf = {.architecture = "gpt2"},
                             .names = kNames};

}  // namespace kiln
