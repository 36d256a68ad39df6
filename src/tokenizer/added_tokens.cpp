#include "tokenizer/added_tokens.h"

#include "system/utf8.h"
#include "tokenizer/regex.h"

namespace kiln {
namespace {

std::size_t value_of(char byte) { return static_cast<unsigned char>(byte); }
std::size_t key_of(std::size_t high, char byte) { return 256 * high + value_of(byte); }

/// The bytes of the first or the last character, if it is of this class. Otherwise 0.
std::size_t opening_length(std::string_view text, const Regex& kind) {
  const std::size_t length = text.empty() ? 0 : first_character(text).length;
  return kind.occurs_in(text.substr(0, length)) ? length : 0;
}
std::size_t closing_length(std::string_view text, const Regex& kind) {
  return text.empty() ? 0 : opening_length(last_character(text), kind);
}

bool is_within_word(std::string_view text, std::size_t begin, std::size_t end) {
  static const Regex word(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])");
  return closing_length(text.substr(0, begin), word) + opening_length(text.substr(end), word) > 0;
}

/// Widens [begin, end) over the white space that the token takes.
void take_spaces(const AddedToken& token, std::string_view text, std::size_t& begin,
                 std::size_t& end) {
  static const Regex space(R"(\p{White_Space})");
  for (std::size_t length = 1; token.lstrip && length > 0; begin -= length)
    length = closing_length(text.substr(0, begin), space);
  for (std::size_t length = 1; token.rstrip && length > 0; end += length)
    length = opening_length(text.substr(end), space);
}

}  // namespace

void AddedTokens::add(AddedToken token) {
  const std::string& text = token.text;
  std::size_t node = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto [edge, is_new] = edges_.emplace(key_of(node, text[i]), token_at_node_.size());
    if (is_new) token_at_node_.push_back(-1);
    node = edge->second;
    if (i > 0) byte_pairs_.set(key_of(value_of(text[i - 1]), text[i]));
  }
  first_bytes_.set(value_of(text.front()));
  last_bytes_.set(value_of(text.back()));
  any_ordinary_ = any_ordinary_ || !token.special;
  token_at_node_[node] = static_cast<int32_t>(tokens_.size());
  tokens_.push_back(std::move(token));
}

const AddedToken* AddedTokens::find(std::string_view text) const {
  const AddedToken* longest = nullptr;
  std::size_t node = 0;
  for (const char byte : text) {
    const auto edge = edges_.find(key_of(node, byte));
    if (edge == edges_.end()) break;
    node = edge->second;
    if (token_at_node_[node] >= 0) longest = &tokens_[token_at_node_[node]];
  }
  return longest;
}

void AddedTokens::split(std::string_view text, bool special_tokens, std::vector<int32_t>& ids,
                        const std::function<void(std::string_view)>& between) const {
  std::size_t done = 0;
  for (std::size_t at = any(special_tokens) ? 0 : text.size(); at < text.size();) {
    const AddedToken* token = first_bytes_[value_of(text[at])] ? find(text.substr(at)) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    // As in Hugging Face's tokenizers, a match that does not count still hides those within it.
    std::size_t begin = at;
    std::size_t end = at += token->text.size();
    if ((token->special && !special_tokens) ||
        (token->single_word && is_within_word(text, begin, end)))
      continue;
    take_spaces(*token, text, begin, end);
    if (done < begin) between(text.substr(done, begin - done));
    ids.push_back(token->id);
    done = end;
  }
  if (done < text.size()) between(text.substr(done));
}

bool AddedTokens::may_touch(char before, char after) const {
  return last_bytes_[value_of(before)] || first_bytes_[value_of(after)] ||
         byte_pairs_[key_of(value_of(before), after)];
}

}  // namespace kiln
