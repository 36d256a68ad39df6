#include "tokenizer/bpe.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "tokenizer/pretokenizer.h"

namespace kiln {
namespace {

constexpr std::size_t kRememberedWords = 1 << 16;
constexpr int32_t kNone = -1;

}  // namespace

BpeEncoder::BpeEncoder(const Bpe& bpe, bool special_tokens)
    : bpe_(&bpe), words_(bpe.merges.empty() ? 0 : kRememberedWords) {
  for (const Bpe::Added& token : bpe.added) {
    if (token.special && !special_tokens) continue;
    added_.push_back(token);
    if (added_openings_.find(token.text[0]) == std::string::npos) added_openings_ += token.text[0];
  }
  std::sort(added_.begin(), added_.end(),
            [](const Bpe::Added& a, const Bpe::Added& b) { return a.text.size() > b.text.size(); });
}

void BpeEncoder::encode(std::string_view text, std::vector<int32_t>& tokens) {
  for (std::size_t at = 0;
       (at = text.find_first_of(added_openings_, at)) != std::string_view::npos;) {
    const auto found = std::find_if(added_.begin(), added_.end(), [&](const Bpe::Added& token) {
      return text.substr(at).starts_with(token.text);
    });
    if (found == added_.end()) {
      ++at;
      continue;
    }
    encode_plain(text.substr(0, at), tokens);
    tokens.push_back(found->token);
    text.remove_prefix(at + found->text.size());
    at = 0;
  }
  encode_plain(text, tokens);
}

void BpeEncoder::encode_plain(std::string_view text, std::vector<int32_t>& tokens) {
  if (bpe_->merges.empty()) {
    for (const char byte : text) tokens.push_back(bpe_->byte_tokens[static_cast<uint8_t>(byte)]);
    return;
  }
  while (!text.empty()) {
    const std::size_t length = word_length(text);
    encode_word(text.substr(0, length), tokens);
    text.remove_prefix(length);
  }
}

void BpeEncoder::encode_word(std::string_view word, std::vector<int32_t>& tokens) {
  if (word.size() == 1) {
    tokens.push_back(bpe_->byte_tokens[static_cast<uint8_t>(word[0])]);
    return;
  }
  Remembered& known = words_[std::hash<std::string_view>()(word) % kRememberedWords];
  if (std::string_view(known.text.data(), known.length) == word) {
    for (std::size_t i = 0; i < known.count; ++i) tokens.push_back(known.tokens[i]);
    return;
  }
  const std::size_t first = tokens.size();
  merge(word, tokens);
  const std::size_t count = tokens.size() - first;
  if (word.size() > known.text.size() || count > known.tokens.size()) return;
  known.length = static_cast<uint8_t>(word.copy(known.text.data(), word.size()));
  known.count = static_cast<uint8_t>(count);
  std::copy_n(&tokens[first], count, known.tokens.begin());
}

const Bpe::Merge* BpeEncoder::merge_at(int32_t left) const {
  if (left == kNone || symbols_[left].next == kNone) return nullptr;
  const auto found =
      bpe_->merges.find(Bpe::pair_of(symbols_[left].token, symbols_[symbols_[left].next].token));
  return found == bpe_->merges.end() ? nullptr : &found->second;
}

/// Merges the pair of the lowest rank, leftmost first, until none is left. With the symbols in a
/// list and their pairs in a heap, a word of n bytes takes n log n.
void BpeEncoder::merge(std::string_view word, std::vector<int32_t>& tokens) {
  const auto size = static_cast<int32_t>(word.size());
  const auto offer = [this](int32_t left) {
    if (const Bpe::Merge* merge = merge_at(left)) {
      queue_.push_back(Bpe::pair_of(merge->rank, left));
      std::push_heap(queue_.begin(), queue_.end(), std::greater());
    }
  };
  symbols_.clear();
  for (int32_t i = 0; i < size; ++i) {
    symbols_.push_back(
        {bpe_->byte_tokens[static_cast<uint8_t>(word[i])], i - 1, i + 1 < size ? i + 1 : kNone});
  }
  for (int32_t i = 0; i < size; ++i) offer(i);
  while (!queue_.empty()) {
    std::pop_heap(queue_.begin(), queue_.end(), std::greater());
    const uint64_t offered = queue_.back();
    queue_.pop_back();
    const auto left = static_cast<int32_t>(offered);
    const Bpe::Merge* merge = merge_at(left);
    // Either symbol may have merged with another since the pair was offered.
    if (merge == nullptr || Bpe::pair_of(merge->rank, left) != offered) continue;
    Symbol& symbol = symbols_[left];
    symbol.token = merge->token;
    symbol.next = std::exchange(symbols_[symbol.next].next, kNone);
    if (symbol.next != kNone) symbols_[symbol.next].previous = left;
    offer(symbol.previous);
    offer(left);
  }
  for (int32_t i = 0; i != kNone; i = symbols_[i].next) tokens.push_back(symbols_[i].token);
}

}  // namespace kiln
