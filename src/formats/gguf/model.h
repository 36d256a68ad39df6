// The table between kiln's parameters and llama.cpp's tensors.
#pragma once

#include "formats/gguf/metadata.h"
#include "model/weight_source.h"

namespace kiln::gguf {

/// For a config that `exported_config` has accepted.
[[nodiscard]] std::vector<TensorToWrite> tensors_of(const WeightSource& weights, Dtype dtype);

/// Only the matrices A and B of a model with adapters, in a type that is not quantised.
[[nodiscard]] std::vector<TensorToWrite> adapter_tensors_of(const WeightSource& weights,
                                                            Dtype dtype);

/// The model that a file's own keys and tensors describe. The reader must outlive the result.
[[nodiscard]] WeightSource open_model(const Reader& file);

}  // namespace kiln::gguf
