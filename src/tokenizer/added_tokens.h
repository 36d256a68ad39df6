#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace kiln {

/// A token that is found in the text before the text is cut into words.
struct AddedToken {
  std::string text;
  int32_t id = 0;
  bool special = false;
  bool single_word = false;  ///< It does not count within a word.
  bool lstrip = false;       ///< It takes the white space before it.
  bool rstrip = false;       ///< It takes the white space after it.
  bool operator==(const AddedToken&) const = default;
};

/// Finds added tokens: the leftmost, and of those the longest.
class AddedTokens {
 public:
  /// The token's text must not be empty.
  void add(AddedToken token);
  [[nodiscard]] const std::vector<AddedToken>& all() const { return tokens_; }
  /// Whether `split` can find anything.
  [[nodiscard]] bool any(bool special_tokens) const {
    return special_tokens ? !tokens_.empty() : any_ordinary_;
  }

  /// Appends the ids of the tokens in `text`, and calls `between` in turn with each stretch around
  /// them that is not empty. Unless `special_tokens`, those stay in the stretches.
  void split(std::string_view text, bool special_tokens, std::vector<int32_t>& ids,
             const std::function<void(std::string_view)>& between) const;

  /// Whether a token could hold, or begin or end between, these two neighbouring bytes.
  [[nodiscard]] bool may_touch(char before, char after) const;

 private:
  /// The longest that `text` starts with.
  [[nodiscard]] const AddedToken* find(std::string_view text) const;

  std::vector<AddedToken> tokens_;
  bool any_ordinary_ = false;
  /// A trie whose root is node 0. An edge's key is its node × 256 + its byte.
  std::unordered_map<std::size_t, std::size_t> edges_;
  std::vector<int32_t> token_at_node_{-1};  ///< An index into `tokens_`, or -1.
  std::bitset<256> first_bytes_, last_bytes_;
  std::bitset<65536> byte_pairs_;
};

}  // namespace kiln
