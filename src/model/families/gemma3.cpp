// Gemma 3: what gemma.h lists, with norms that multiply by 1 + weight.

#include "model/families/gemma.h"

namespace kiln {
namespace {

constexpr const char* kScalar = "query_pre_attn_scalar";

/// The scores are divided by the root of `scalar`.
void set_attention_scale(Config& c, int64_t scalar) {
  c.attention_scale = scalar == c.head_size ? 0 : 1 / std::sqrt(static_cast<double>(scalar));
}

Config read_config(const ConfigFields& f, const Family& family) {
  Config c = gemma::read_shared_fields(f, family,
                                       {.layers = 26,
                                        .heads = 8,
                                        .channels = 2304,
                                        .context = 131072,
                                        .vocab = 262208,
                                        .kv_heads = 4,
                                        .head_size = 256,
                                        .mlp = 9216,
                                        .tied = true},
                                       4096);
  f.require("use_bidirectional_attention", {false});
  if (f.has("attn_logit_softcapping"))
    f.refuse("attn_logit_softcapping", "and kiln caps only the logits");
  set_attention_scale(c, f.whole(kScalar, 256));
  require_heads_divide_channels(f, c);
  require_layer_types(f, c);
  return c;
}

void write_config(const Config& c, Json& json) {
  write_rope(c.rope, json);
  gemma::write_shared_fields(c, json);
  json["rope_local_base_freq"] = c.window_rope_theta > 0 ? c.window_rope_theta : c.rope.theta;
  json[kScalar] = std::llround(std::pow(c.layer(0).attention.scale, -2));
}

void set_defaults(Config& c) { gemma::set_shared_defaults(c, 1024); }

/// llama.cpp knows the 27B model by its depth.
void as_in_llama_cpp(Config& c) {
  gemma::scale_embedding(c);
  set_attention_scale(c, c.layers == 62 ? c.channels / c.heads : c.head_size);
}

std::string_view unsupported_in_gguf(const Config& c) {
  Config there = c;
  as_in_llama_cpp(there);
  return there != c ? "a query_pre_attn_scalar of its own" : gemma::unsupported_in_either_gguf(c);
}

constexpr Family kFamily{.name = "gemma3",
                         .block = {.activation = Activation::kGeglu,
                                   .norm_place = NormPlace::kAround,
                                   .qk_norm = QkNormKind::kEachHead,
                                   .offset_norms = true,
                                   .window_interval = gemma::kWindowInterval},
                         .read = read_config,
                         .write = write_config,
                         .set_defaults = set_defaults,
                         .hf = {.model_class = "Gemma3ForCausalLM",
                                .multimodal_class = "Gemma3ForConditionalGeneration",
                                .multimodal_body = "language_model.model."},
                         .gguf = {.architecture = "gemma3",
                                  .has_window = true,
                                  .has_window_pattern = true,
                                  .numbers = gemma::kGgufNumbers,
                                  .built_in = as_in_llama_cpp,
                                  .unsupported = unsupported_in_gguf},
                         .names = gemma::kNames};

const Registration<const Family*> kFamilies([] { return std::vector{&kFamily}; });

}  // namespace
}  // namespace kiln
