#pragma once

#include "formats/hf_names.h"

namespace kiln {

/// The shape in which Hugging Face's files, and PEFT's, hold a parameter.
[[nodiscard]] Shape stored_shape(const Parameter& parameter, const HfName& name);

// Between a host tensor of the parameter's own shape and one of that shape.
[[nodiscard]] Tensor to_stored(const Tensor& tensor, const Parameter& parameter,
                               const HfName& name);
[[nodiscard]] Tensor from_stored(const Tensor& tensor, const Parameter& parameter,
                                 const HfName& name);

/// Where a file holds each expert by itself: the names of a stack's matrices, in the order of its
/// rows. `stack` is the name that the whole has. It is empty for any other parameter.
[[nodiscard]] std::vector<std::string> separate_names(const Parameter& parameter,
                                                      const std::string& stack);

}  // namespace kiln
