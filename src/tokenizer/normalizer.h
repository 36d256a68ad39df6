#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "tokenizer/regex.h"

namespace kiln {

/// Rewrites text before it is cut into words.
struct Normalizer {
  /// NFC, NFD, NFKC or NFKD.
  struct UnicodeForm {
    bool composed, compatible;
    bool operator==(const UnicodeForm&) const = default;
  };
  struct Prepend {
    std::string text;
    bool operator==(const Prepend&) const = default;
  };
  struct Replace {
    Regex pattern;
    std::string content;
    bool operator==(const Replace&) const = default;
  };
  using Step = std::variant<UnicodeForm, Prepend, Replace>;

  /// Nothing is prepended to a text that `continues` an earlier one.
  [[nodiscard]] std::string apply(std::string_view text, bool continues) const;
  bool operator==(const Normalizer&) const = default;

  std::vector<Step> steps;
};

/// `text` with `content` in place of each match.
[[nodiscard]] std::string replaced(std::string_view text, const Regex& pattern,
                                   std::string_view content);

}  // namespace kiln
