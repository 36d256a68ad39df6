#include "model/families/rope_json.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>

namespace kiln {
namespace {

void read_yarn(const ConfigFields& f, int64_t context, RopeConfig& rope) {
  const auto unless_zero = [&](const char* field, double otherwise) {
    return f.real(field, 0) != 0 ? f.real(field, 0) : otherwise;
  };
  rope.factor =
      f.real("factor", static_cast<double>(context) / static_cast<double>(rope.original_context));
  rope.fast_turns = unless_zero("beta_fast", 32);
  rope.slow_turns = unless_zero("beta_slow", 1);
  rope.truncate = f.flag("truncate", true);
  const auto growth = [&](double rate) {
    return 1 + 0.1 * rate * std::log(std::max(rope.factor, 1.0));
  };
  const double over = f.real("mscale", 0);
  const double under = f.real("mscale_all_dim", 0);
  rope.attention_factor = f.real(
      "attention_factor", over != 0 && under != 0 ? growth(over) / growth(under) : growth(1));
}

const char* parameters_field(const ConfigFields& model) {
  const bool has_older = model.has("rope_scaling") && !model.json()["rope_scaling"].empty();
  return has_older ? "rope_scaling" : "rope_parameters";
}

}  // namespace

ConfigFields rope_parameters(const ConfigFields& model) {
  return model.object(parameters_field(model));
}

RopeConfig read_rope(const ConfigFields& model, const ConfigFields& parameters, int64_t context,
                     double usual_theta) {
  const auto kinds =
      std::span(kRopeScalingNames).first(static_cast<std::size_t>(RopeScaling::kLongRope));
  RopeConfig rope{.theta = parameters.real("rope_theta", model.real("rope_theta", usual_theta)),
                  .scaling = static_cast<RopeScaling>(parameters.choice(
                      parameters.has("rope_type") ? "rope_type" : "type", kinds))};
  for (const ConfigFields* place : {&model, &parameters})
    place->require("partial_rotary_factor", {1});
  if (rope.scaling == RopeScaling::kNone) return rope;
  const auto required = [&](const char* field) {
    if (!parameters.has(field))
      model.refuse(parameters_field(model), fmt::format("which lacks {}", field));
    return parameters.real(field, 0);
  };
  if (rope.scaling != RopeScaling::kYarn) rope.factor = required("factor");
  if (rope.scaling == RopeScaling::kLinear) return rope;
  constexpr const char* kOriginal = "original_max_position_embeddings";
  rope.original_context = model.whole(kOriginal, parameters.whole(kOriginal, context));
  if (rope.scaling == RopeScaling::kYarn) {
    read_yarn(parameters, context, rope);
  } else {
    rope.slow_turns = required("low_freq_factor");
    rope.fast_turns = required("high_freq_factor");
  }
  return rope;
}

RopeConfig read_rope(const ConfigFields& model, int64_t context, double usual_theta) {
  const ConfigFields parameters = rope_parameters(model);
  if (std::ranges::any_of(parameters.json(), &ParsedJson::is_object))
    model.refuse(parameters_field(model), "and this family has one RoPE for all layers");
  return read_rope(model, parameters, context, usual_theta);
}

Json rope_json(const RopeConfig& rope) {
  Json json{{"rope_type", kRopeScalingNames.at(static_cast<std::size_t>(rope.scaling))}};
  if (rope.scaling != RopeScaling::kNone) json["factor"] = rope.factor;
  if (rope.original_context > 0) json["original_max_position_embeddings"] = rope.original_context;
  if (rope.scaling == RopeScaling::kLlama3) {
    json.update(Json{{"low_freq_factor", rope.slow_turns}, {"high_freq_factor", rope.fast_turns}});
  } else if (rope.scaling == RopeScaling::kYarn) {
    json.update(Json{{"beta_slow", rope.slow_turns},
                     {"beta_fast", rope.fast_turns},
                     {"truncate", rope.truncate},
                     {"attention_factor", rope.attention_factor}});
  }
  return json;
}

void write_rope(const RopeConfig& rope, Json& json) {
  json["rope_theta"] = rope.theta;
  json["rope_scaling"] = rope.scaling == RopeScaling::kNone ? Json() : rope_json(rope);
  json["rope_parameters"] = rope_json(rope);
  json["rope_parameters"]["rope_theta"] = rope.theta;
}

}  // namespace kiln
