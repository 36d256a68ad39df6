// What Gemma 3 and Gemma 4 have in common: a norm before and after each branch, GeGLU, an embedding
// times √channels, and a window with a RoPE of its own in five layers of six.
#pragma once

#include <cmath>
#include "model/families/config_json.h"
#include "model/families/rope_json.h"

namespace kiln::gemma {

inline constexpr int64_t kWindowInterval = 6;
inline constexpr double kGlobalTheta = 1e6;
inline constexpr double kWindowTheta = 1e4;

inline constexpr std::array<TensorName, 1> kNames{
    {{"norm2", "pre_feedforward_layernorm", "ffn_norm"}}};
inline constexpr std::array<GgufNumber, 1> kGgufNumbers{
    {{"final_logit_softcapping", &Config::logit_cap}}};

inline void scale_embedding(Config& c) {
  c.embedding_scale = std::sqrt(static_cast<double>(c.channels));
}

inline void set_shared_defaults(Config& c, int64_t window) {
  scale_embedding(c);
  c.window = window;
  c.rope.theta = kGlobalTheta;
  c.window_rope_theta = kWindowTheta;
}

inline Config read_shared_fields(const ConfigFields& f, const Family& family,
                                 const UsualSizes& usual, int64_t usual_window) {
  Config c = read_sizes(f, family, usual);
  scale_embedding(c);
  c.qkv_bias = c.proj_bias = f.flag("attention_bias", false);
  c.logit_cap = f.real("final_logit_softcapping", 0);
  c.window = f.whole_or_null("sliding_window", usual_window);
  if (c.window == 0) f.refuse("sliding_window", "expected a number");
  c.window_interval = interval_in(f, "layer_types", "full_attention",
                                  f.whole("sliding_window_pattern", kWindowInterval));
  read_ropes_by_type(f, kGlobalTheta, "rope_local_base_freq", kWindowTheta, c);
  if (c.window_rope_theta == 0 && c.rope.scaling == RopeScaling::kNone)
    c.window_rope_theta = c.rope.theta;
  return c;
}

inline void write_shared_fields(const Config& c, Json& json) {
  write_sizes(c, json);
  json.update(Json{{"attention_bias", c.qkv_bias},
                   {"final_logit_softcapping", c.logit_cap > 0 ? Json(c.logit_cap) : Json()},
                   {"sliding_window", c.window > 0 ? Json(c.window) : Json()},
                   {"layer_types", layer_types(c)},
                   {"rope_parameters", ropes_by_type(c)}});
  if (c.window_interval > 0) json["sliding_window_pattern"] = c.window_interval;
}

inline std::string_view unsupported_in_either_gguf(const Config& c) {
  if (c.qkv_bias) return "biases";
  if (c.layer(0).attention.shape.window == 0) return "no layer with a window";

  return c.window_rope_theta == 0 ? "scaled RoPE in its layers with a window" : "";
}

}  // namespace kiln::gemma
