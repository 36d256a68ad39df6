// RoPE as config.json spells it.
#pragma once

#include "model/config.h"
#include "model/families/config_fields.h"

namespace kiln {

/// The object that has a model's RoPE parameters. Up to Transformers 4 that is `rope_scaling`,
/// beside `rope_theta`, and from 5 on `rope_parameters`. Where a file has both, the older counts.
[[nodiscard]] ConfigFields rope_parameters(const ConfigFields& model);

/// Reads RoPE for a model whose layers all have the same RoPE, on their whole heads.
[[nodiscard]] RopeConfig read_rope(const ConfigFields& model, int64_t context,
                                   double usual_theta = RopeConfig().theta);

/// Reads RoPE on the start of each head, whose share `partial_rotary_factor` gives.
[[nodiscard]] RopeConfig read_partial_rope(const ConfigFields& model, int64_t context,
                                           double usual_fraction);

/// Reads one RoPE for the layers with a window and one for the others. Up to Transformers 4, the
/// former's base is in `window_theta_field`, and `rope_scaling` is for the latter.
void read_ropes_by_type(const ConfigFields& model, double usual_theta,
                        const char* window_theta_field, double usual_window_theta, Config& c);

/// `rope_parameters`, for one RoPE and for one for each type of layer.
[[nodiscard]] Json rope_json(const RopeConfig& rope);
[[nodiscard]] Json ropes_by_type(const Config& c);

/// Writes both spellings, since a reader that knows one silently ignores the other.
void write_rope(const RopeConfig& rope, Json& json);

}  // namespace kiln
