// The table between kiln's config and llama.cpp's keys.
#pragma once

#include "formats/gguf/file.h"
#include "model/config.h"

namespace kiln::gguf {

/// The tensors that have a divisor for each of RoPE's frequencies.
inline constexpr const char* kRopeDivisors = "rope_freqs.weight";
inline constexpr std::array kLongRopeDivisors{"rope_factors_short.weight",
                                              "rope_factors_long.weight"};

/// The size of the heads that `config.rope` turns.
[[nodiscard]] inline int64_t global_head_size(const Config& config) {
  return config.global_head_size > 0 ? config.global_head_size : config.head_size;
}

/// Rejects a model that llama.cpp would compute otherwise. If it knows no sliding window for the
/// family, the context is cut to the window, with a notice.
[[nodiscard]] Config exported_config(const Config& config);

/// For a config that `exported_config` has accepted.
[[nodiscard]] Metadata metadata_of(const Config& config, Dtype dtype);

/// The model that a file's own keys describe.
[[nodiscard]] Config stored_config(const Reader& file);

}  // namespace kiln::gguf
