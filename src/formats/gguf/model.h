#pragma once

// The table between kiln's config and parameters, and llama.cpp's keys and tensors.

#include "formats/gguf/file.h"
#include "model/weight_source.h"

namespace kiln::gguf {

/// Rejects a model that llama.cpp would compute otherwise. If it knows no sliding window for the
/// family, the context is cut to the window, with a notice.
[[nodiscard]] Config exported_config(const Config& config);

/// The functions below take a config that `exported_config` has accepted.
[[nodiscard]] Metadata metadata_of(const Config& config, Dtype dtype);
[[nodiscard]] std::vector<TensorToWrite> tensors_of(const WeightSource& weights, Dtype dtype);

/// The model that a file's own keys and tensors describe. The reader must outlive the result.
[[nodiscard]] WeightSource open_model(const Reader& file);

}  // namespace kiln::gguf
