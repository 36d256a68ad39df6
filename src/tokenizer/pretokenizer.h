#pragma once

#include <cstdint>
#include <functional>
#include <variant>
#include <vector>

#include "tokenizer/regex.h"

namespace kiln {

inline constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view kLlama3Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view kQwenPattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// Qwen's, with combining marks as parts of words.
inline constexpr std::string_view kQwen35Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
    R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// Where a stretch of text lies, which decides whether it gets a leading space.
enum class TextPlace : uint8_t {
  kStart,      ///< At the start of a document.
  kInside,     ///< After an added token, or after a split.
  kContinued,  ///< After a cut that was made only to share the work.
};

/// Cuts text into words, within which tokens then merge. Each step works on the pieces that the
/// step before it made.
struct Pretokenizer {
  struct Split {
    /// What becomes of a match.
    enum class Behavior : uint8_t {
      kIsolated,
      kRemoved,
      kMergedWithPrevious,
      kMergedWithNext,
      kContiguous
    };
    Regex pattern;
    Behavior behavior = Behavior::kIsolated;
    bool invert = false;  ///< The text between matches counts as the matches.
    bool operator==(const Split&) const = default;
  };
  /// Writes `replacement` for each space, and may put one first if none is there. With a space as
  /// the replacement, this is ByteLevel's `add_prefix_space`.
  struct Metaspace {
    enum class Prepend : uint8_t { kNever, kFirst, kAlways };
    std::string replacement;
    Prepend prepend;
    bool operator==(const Metaspace&) const = default;
  };
  using Step = std::variant<Split, Metaspace>;
  using WordSink = std::function<void(std::string_view)>;

  /// Hands `sink` each word, none of them empty.
  void split(std::string_view text, TextPlace place, const WordSink& sink) const;
  bool operator==(const Pretokenizer&) const = default;

  std::vector<Step> steps;
};

/// Says whether text may be cut between two characters.
using CutFilter = std::function<bool(std::string_view before, std::string_view after)>;

/// The last place, from `from` on, that `allows` and where a word ends by the patterns of GPT-2,
/// Llama 3 and Qwen, whatever is around it; 0 if there is none.
[[nodiscard]] std::size_t last_word_end(std::string_view text, std::size_t from,
                                        const CutFilter& allows);

/// As `last_word_end` with no filter, or with `only_at_spaces` only before white space. It knows
/// nothing of a tokenizer's normalizer or added tokens, as BpeEncoder::last_cut does.
[[nodiscard]] std::size_t last_word_boundary(std::string_view text, std::size_t from,
                                             bool only_at_spaces);

}  // namespace kiln
