#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/numeric.h"

namespace kiln {

inline constexpr int64_t kGpt2Vocab = 50257;

struct Config {
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t channels = 0;
  int64_t context = 0;
  int64_t vocab = 0;

  /// Rows of the token embedding in memory. The padding is zero and keeps the matmuls aligned.
  [[nodiscard]] int64_t padded_vocab() const { return round_up(vocab, 128); }
  /// Without padding.
  [[nodiscard]] int64_t parameter_count() const;
  /// Forward and backward: 6 for each parameter, and causal attention over `seq` tokens.
  [[nodiscard]] double training_flops_per_token(int64_t seq) const;

  /// Throws an InputError, which names `source`, unless this is a model within kiln's limits.
  void validate(std::string_view source) const;

  bool operator==(const Config&) const = default;
};

/// In the syntax of a shape.
[[nodiscard]] std::string to_string(const Config& config);

/// Reads a preset (`d12`) or a shape (`layers=2,heads=2,channels=64,context=64`). A shape with no
/// `vocab` gets `default_vocab`. Returns nothing for text that is neither.
[[nodiscard]] std::optional<Config> parse_config(std::string_view spec, int64_t default_vocab);

/// For messages.
[[nodiscard]] std::string preset_names();

}  // namespace kiln
