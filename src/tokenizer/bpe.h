#pragma once

#include <array>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/numeric.h"

namespace kiln {

/// The rules of a byte-level BPE.
struct Bpe {
  struct Merge {
    int32_t rank;  ///< Lower ranks merge first.
    int32_t token;
  };
  /// A token that is found in the text before the text is cut into words.
  struct Added {
    std::string text;
    int32_t token;
    bool special;
  };

  static uint64_t pair_of(int32_t left, int32_t right) {
    return (static_cast<uint64_t>(left) << 32U) | static_cast<uint32_t>(right);
  }

  std::array<int32_t, 256> byte_tokens{};
  std::unordered_map<uint64_t, Merge> merges;
  std::vector<Added> added;
};

/// Encodes text, and remembers common words. Each thread needs its own.
class BpeEncoder {
 public:
  /// Unless `special_tokens`, the text of a special token is encoded like any other.
  BpeEncoder(const Bpe& bpe, bool special_tokens);

  /// Appends to `tokens`.
  void encode(std::string_view text, std::vector<int32_t>& tokens);
  [[nodiscard]] bool matches_added_tokens() const { return !added_.empty(); }

 private:
  struct Symbol {
    int32_t token, previous, next;
  };
  /// One line of the CPU's cache.
  struct Remembered {
    std::array<char, 26> text;
    uint8_t length, count;
    std::array<int32_t, 9> tokens;
  };

  void encode_plain(std::string_view text, std::vector<int32_t>& tokens);
  void encode_word(std::string_view word, std::vector<int32_t>& tokens);
  void merge(std::string_view word, std::vector<int32_t>& tokens);
  /// Of the symbol at `left` with the next, if they have one.
  [[nodiscard]] const Bpe::Merge* merge_at(int32_t left) const;

  const Bpe* bpe_;
  std::vector<Bpe::Added> added_;  ///< Longest first.
  std::string added_openings_;
  std::vector<Remembered> words_;  ///< By hash. A new word replaces the one in its place.
  std::vector<Symbol> symbols_;
  std::vector<uint64_t> queue_;
};

}  // namespace kiln
