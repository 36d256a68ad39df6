#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace kiln {

/// A compiled PCRE2 pattern over UTF-8. Copies are cheap, and threads may share one.
class Regex {
 public:
  struct Match {
    std::size_t begin, end;
  };

  /// The matches in one text, from left to right. A byte that is not UTF-8 is matched as a control
  /// character would be.
  class Matches {
   public:
    Matches(const Regex& regex, std::string_view text);
    Matches(const Matches&) = delete;
    Matches& operator=(const Matches&) = delete;

    [[nodiscard]] std::optional<Match> next();

   private:
    const Regex& regex_;
    std::string repaired_;
    std::string_view text_;
    std::size_t at_ = 0;
    std::size_t last_end_ = std::string_view::npos;
  };

  /// Rejects a pattern that does not compile, on behalf of `source`.
  explicit Regex(std::string pattern, const std::string& source = "kiln");
  /// Matches exactly `text`.
  static Regex literal(std::string_view text);
  /// From the dialect of tokenizer.json, which is Oniguruma's. Syntax that PCRE2 would read
  /// otherwise is refused.
  static Regex from_oniguruma(std::string_view pattern, const std::string& source);

  [[nodiscard]] bool occurs_in(std::string_view text) const;
  bool operator==(const Regex& other) const { return pattern_ == other.pattern_; }

 private:
  std::string pattern_;
  bool has_classes_;  ///< It asks for Unicode's categories.
  std::shared_ptr<void> code_;
};

}  // namespace kiln
