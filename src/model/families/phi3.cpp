// Phi-3 and Phi-4: Llama with one matrix for Q, K and V and one for the MLP's gates and values.
// RoPE may turn only the start of each head, and may be scaled by LongRoPE.

#include <algorithm>
#include <cmath>

#include "model/families/config_json.h"
#include "model/families/rope_json.h"

namespace kiln {
namespace {

constexpr const char* kOriginalContext = "original_max_position_embeddings";
constexpr const char* kFraction = "partial_rotary_factor";

double usual_attention_factor(const RopeConfig& rope, double factor) {
  return std::sqrt(1 + std::log(std::max(factor, 1.0)) / std::log(rope.original_context));
}

/// LongRoPE has one set of divisors for a sequence within the original context, and another for all
/// of a longer one. A cache cannot follow that switch, so kiln stays within the original context.
void read_long_rope(const ConfigFields& f, const ConfigFields& parameters, Config& c) {
  RopeConfig& rope = c.rope;
  rope.scaling = RopeScaling::kLongRope;
  rope.original_context = f.whole(kOriginalContext, 4096, 2);
  rope.factor = static_cast<double>(c.context) / static_cast<double>(rope.original_context);
  rope.attention_factor = parameters.real(
      "attention_factor", usual_attention_factor(rope, parameters.real("factor", rope.factor)));
  c.context = std::min(c.context, rope.original_context);

  const ParsedJson divisors = parameters.json().value("short_factor", ParsedJson());
  const auto is_positive = [](const ParsedJson& value) { return value.is_number() && value > 0; };
  if (!divisors.is_array() || std::ssize(divisors) != rope.turned(c.head_size) / 2 ||
      !std::ranges::all_of(divisors, is_positive))
    parameters.refuse("short_factor", "expected a number above 0 for each pair that turns");
  divisors.get_to(rope.divisors);
}

Config read_config(const ConfigFields& f, const Family& family) {
  Config c = read_sizes(f, family,
                        {.channels = 3072,
                         .context = 4096,
                         .vocab = 32064,
                         .mlp = 8192,
                         .norm_epsilon = 1e-5,
                         .known_code = "modeling_phi3.Phi3ForCausalLM"});
  c.window = f.whole_or_null("sliding_window", 0);
  require_layer_types(f, c);

  const ConfigFields parameters = rope_parameters(f);
  c.rope.theta = parameters.real("rope_theta", f.real("rope_theta", c.rope.theta));
  c.rope.fraction = parameters.real(kFraction, f.real(kFraction, 1));
  if (c.rope.fraction <= 0 || c.rope.fraction > 1)
    (parameters.has(kFraction) ? parameters : f).refuse(kFraction, "expected a share of the head");
  // Older files call LongRoPE su or yarn.
  constexpr std::array<std::string_view, 4> kKinds{"default", "longrope", "su", "yarn"};
  if (parameters.choice(parameters.has("rope_type") ? "rope_type" : "type", kKinds) > 0)
    read_long_rope(f, parameters, c);
  return c;
}

void write_config(const Config& c, Json& json) {
  const RopeConfig& rope = c.rope;
  Json parameters{{"rope_type", "default"}, {"rope_theta", rope.theta}, {kFraction, rope.fraction}};
  Json scaling;
  write_sizes(c, json);
  if (rope.scaling == RopeScaling::kLongRope) {
    std::vector<double> divisors = rope.divisors;
    divisors.resize(rope.turned(c.head_size) / 2, 1);
    // The divisors for long sequences stay as the model came with them.
    const ParsedJson given = rope_parameters({ParsedJson(json), ""}).json();
    scaling = {{"type", "longrope"},
               {"short_factor", divisors},
               {"long_factor", given.value("long_factor", divisors)}};
    if (rope.attention_factor != usual_attention_factor(rope, rope.factor))
      scaling["attention_factor"] = rope.attention_factor;
    parameters.update(scaling);
    parameters["rope_type"] = "longrope";
    json[kOriginalContext] = parameters[kOriginalContext] = rope.original_context;
    json["max_position_embeddings"] =
        std::llround(static_cast<double>(rope.original_context) * rope.factor);
  }
  json.update(Json{{"rope_theta", rope.theta},
                   {kFraction, rope.fraction},
                   {"rope_scaling", scaling},
                   {"rope_parameters", parameters},
                   {"sliding_window", c.window > 0 ? Json(c.window) : Json()}});
}

std::string_view unsupported_in_gguf(const Config& c) {
  return c.heads * c.head_size != c.channels ? "a head size of its own" : "";
}

constexpr std::array<TensorName, 1> kNames{{{"up", "mlp.gate_up_proj", "ffn_up"}}};

constexpr Family kFamily{.name = "phi3",
                         .block = {.fused_qkv = true, .fused_gate_up = true},
                         .read = read_config,
                         .write = write_config,
                         .hf = {.model_class = "Phi3ForCausalLM"},
                         .gguf = {.architecture = "phi3", .unsupported = unsupported_in_gguf},
                         .names = kNames};

const Registration<const Family*> kFamilies([] { return std::vector{&kFamily}; });

}  // namespace
}  // namespace kiln
