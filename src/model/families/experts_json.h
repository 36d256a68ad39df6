#pragma once

#include "model/families/config_json.h"

namespace kiln {

/// A family's name for the number of its experts. Transformers takes either for most.
inline constexpr const char* kExpertsField = "num_experts";
inline constexpr const char* kLocalExpertsField = "num_local_experts";

/// Reads the number of experts, how many a token picks, and the balancing loss. That has a weight
/// only with `output_router_logits`, as in Transformers.
void read_experts(const ConfigFields& f, const char* count_field, int64_t usual_count,
                  int64_t usual_picks, Config& c);
void write_experts(const Config& c, const char* count_field, Json& json);
/// Gives a shape a few experts, and the balancing loss, which a model that starts afresh needs.
void set_usual_experts(Config& c);
/// The width at which a token's experts cost about as much as the MLP.
[[nodiscard]] inline int64_t usual_expert_width(const Config& c) {
  return round_up(c.mlp / c.active_experts, 64);
}

}  // namespace kiln
