// RoPE as config.json spells it.
#pragma once

#include "model/config.h"
#include "model/families/config_fields.h"

namespace kiln {

/// The object that has a model's RoPE parameters. Up to Transformers 4 that is `rope_scaling`,
/// beside `rope_theta`, and from 5 on `rope_parameters`. Where a file has both, the older counts.
[[nodiscard]] ConfigFields rope_parameters(const ConfigFields& model);

/// Reads one set of RoPE parameters, with no scaling or with linear, llama3 or yarn. Some may stand
/// in the `model`'s own fields instead.
[[nodiscard]] RopeConfig read_rope(const ConfigFields& model, const ConfigFields& parameters,
                                   int64_t context, double usual_theta);
/// Reads RoPE for a model whose layers all have the same RoPE, on their whole heads.
[[nodiscard]] RopeConfig read_rope(const ConfigFields& model, int64_t context,
                                   double usual_theta = RopeConfig().theta);

[[nodiscard]] Json rope_json(const RopeConfig& rope);
/// Writes both spellings, since a reader that knows one silently ignores the other.
void write_rope(const RopeConfig& rope, Json& json);

}  // namespace kiln
