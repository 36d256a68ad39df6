#include "model/families/rope_json.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>

namespace kiln {
namespace {

constexpr const char* kFraction = "partial_rotary_factor";
constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";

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

/// Reads one set of RoPE parameters, with no scaling or with linear, llama3 or yarn. Some may stand
/// in the `model`'s own fields instead.
RopeConfig read_set(const ConfigFields& model, const ConfigFields& parameters, int64_t context,
                    double usual_theta) {
  const auto kinds =
      std::span(kRopeScalingNames).first(static_cast<std::size_t>(RopeScaling::kLongRope));
  RopeConfig rope{.theta = parameters.real("rope_theta", model.real("rope_theta", usual_theta)),
                  .scaling = static_cast<RopeScaling>(parameters.choice(
                      parameters.has("rope_type") ? "rope_type" : "type", kinds))};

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

/// As `read_set`, for RoPE on whole heads, which may also be proportional.
RopeConfig read_whole_set(const ConfigFields& model, const ConfigFields& parameters,
                          int64_t context, double usual_theta) {
  model.require(kFraction, {1});
  if (parameters.json().value("rope_type", ParsedJson()) == "proportional") {
    return {.theta = parameters.real("rope_theta", model.real("rope_theta", usual_theta)),
            .scaling = RopeScaling::kProportional,
            .factor = parameters.real("factor", 1),
            .fraction = parameters.real(kFraction, 1)};
  }
  const RopeConfig rope = read_set(model, parameters, context, usual_theta);
  parameters.require(kFraction, {1});
  return rope;
}

ConfigFields only_set(const ConfigFields& model) {
  ConfigFields parameters = rope_parameters(model);
  if (std::ranges::any_of(parameters.json(), &ParsedJson::is_object))
    model.refuse(parameters_field(model), "and this family has one RoPE for all layers");
  return parameters;
}

}  // namespace

ConfigFields rope_parameters(const ConfigFields& model) {
  return model.object(parameters_field(model));
}

RopeConfig read_rope(const ConfigFields& model, int64_t context, double usual_theta) {
  return read_whole_set(model, only_set(model), context, usual_theta);
}

RopeConfig read_partial_rope(const ConfigFields& model, int64_t context, double usual_fraction) {
  const ConfigFields parameters = only_set(model);
  RopeConfig rope = read_set(model, parameters, context, RopeConfig().theta);
  rope.fraction = parameters.real(kFraction, model.real(kFraction, usual_fraction));
  return rope;
}

void read_ropes_by_type(const ConfigFields& model, double usual_theta,
                        const char* window_theta_field, double usual_window_theta, Config& c) {
  const ConfigFields both = model.object("rope_parameters");
  const ConfigFields older = model.object("rope_scaling");
  if (older.has(kFull) || older.has(kSliding))
    model.refuse("rope_scaling", "and a set for each type of layer belongs in rope_parameters");
  if (!both.json().empty() && !both.has(kFull) && !both.has(kSliding))
    model.refuse("rope_parameters", "expected a set for each type of layer");
  ParsedJson full = both.object(kFull).json();
  full.update(older.json());
  c.rope = read_whole_set(model, {full, model.source()}, c.context, usual_theta);
  ParsedJson for_window = model.json();
  for_window["rope_theta"] = model.real(window_theta_field, usual_window_theta);
  const RopeConfig sliding = read_whole_set({for_window, model.source()}, both.object(kSliding),
                                            c.context, usual_window_theta);
  if (sliding == c.rope) return;
  if (sliding.scaling != RopeScaling::kNone)
    both.refuse(kSliding, "and kiln scales RoPE there only as in the other layers");
  c.window_rope_theta = sliding.theta;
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
  if (rope.fraction != 1) json[kFraction] = rope.fraction;
  json["rope_theta"] = rope.theta;
  return json;
}

Json ropes_by_type(const Config& c) {
  return {
      {kFull, rope_json(c.rope)},
      {kSliding, rope_json(c.window_rope_theta > 0 ? RopeConfig{c.window_rope_theta} : c.rope)}};
}

void write_rope(const RopeConfig& rope, Json& json) {
  json["rope_theta"] = rope.theta;
  Json scaling = rope_json(rope);
  scaling.erase("rope_theta");
  json["rope_scaling"] = rope.scaling == RopeScaling::kNone ? Json() : scaling;
  json["rope_parameters"] = rope_json(rope);
}

}  // namespace kiln
