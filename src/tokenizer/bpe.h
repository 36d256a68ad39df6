#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace kiln {

inline constexpr int32_t kNoToken = -1;

/// The rules by which byte-pair encoding turns one word into tokens.
struct Bpe {
  struct Merge {
    int32_t rank;  ///< Lower ranks merge first.
    int32_t token;
    bool operator==(const Merge&) const = default;
  };

  static uint64_t pair_of(int32_t left, int32_t right) {
    return (static_cast<uint64_t>(left) << 32U) | static_cast<uint32_t>(right);
  }
  static std::size_t byte_pair(char left, char right) {
    return 256 * std::size_t{static_cast<uint8_t>(left)} + static_cast<uint8_t>(right);
  }

  /// Whether the two parts of `word` get the tokens that the whole gets.
  [[nodiscard]] bool splits_at(std::string_view word, std::size_t at) const;
  bool operator==(const Bpe&) const = default;

  /// A word starts as a token for each byte, or else as one for each character.
  bool byte_level = true;
  std::unordered_map<char32_t, int32_t> character_tokens;
  /// Without `byte_level`, these stand in for a character that has no token. Any may be kNoToken.
  std::array<int32_t, 256> byte_tokens{};
  /// For what still has no token. With kNoToken, that is left out.
  int32_t unknown = kNoToken;
  bool fuse_unknown = false;  ///< A run of unknown tokens becomes one.
  std::unordered_map<uint64_t, Merge> merges;
  /// Words that are one token whatever the merges say. Empty without `ignore_merges`.
  std::unordered_map<std::string, int32_t> whole_words;
  /// The pairs of neighbouring bytes that no token ever spans, by `byte_pair`.
  std::bitset<65536> never_joined;
};

/// Encodes words, and remembers common ones. Each thread needs its own.
class WordEncoder {
 public:
  explicit WordEncoder(const Bpe& bpe);

  /// Appends to `tokens`.
  void encode(std::string_view word, std::vector<int32_t>& tokens);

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

  void recall_or_merge(std::string_view word, std::vector<int32_t>& tokens);
  void add_symbol(int32_t token);
  /// Returns false, and adds nothing, if the bytes have no tokens.
  bool add_symbols_of(std::string_view unit);
  void start_symbols(std::string_view word);
  void merge(std::string_view word, std::vector<int32_t>& tokens);
  /// Of the symbol at `left` with the next, if they have one.
  [[nodiscard]] const Bpe::Merge* merge_at(int32_t left) const;

  const Bpe* bpe_;
  std::vector<Remembered> words_;  ///< By hash. A new word replaces the one in its place.
  std::vector<Symbol> symbols_;
  std::vector<uint64_t> queue_;
  bool has_left_out_ = false;
};

}  // namespace kiln
