#pragma once

// The table between kiln's parameters and Hugging Face's tensors, for loading and for saving.

#include "model/parameter_table.h"

namespace kiln {

/// Where Hugging Face's files keep a parameter.
struct HfName {
  std::string prefix;  ///< That of the model's body, such as "model.". The head has none.
  std::string name;    ///< Such as "layers.3.self_attn.q_proj.weight".
  bool transposed;   ///< GPT-2's matrices, and gpt-oss's experts, are stored as (inputs, outputs).
  bool interleaved;  ///< Each gate's output lies before its value's.
  std::string published;  ///< The name in the family's published files, which is usually `name`.
};

[[nodiscard]] HfName hf_name(const Parameter& parameter, const Family& family);

/// A name from a file without its prefix, and without what wrappers for distributed or compiled
/// training have added. It compares with HfName's `name`.
[[nodiscard]] std::string unwrapped_name(std::string_view stored);

}  // namespace kiln
