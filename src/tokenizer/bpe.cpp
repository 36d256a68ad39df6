#include "tokenizer/bpe.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "system/file.h"
#include "system/log.h"
#include "system/utf8.h"

namespace kiln {
namespace {

constexpr std::size_t kRememberedWords = 1 << 16;
constexpr int32_t kNone = -1;

}  // namespace

bool Bpe::splits_at(std::string_view word, std::size_t at) const {
  return never_joined[byte_pair(word[at - 1], word[at])] &&
         (byte_level || !is_continuation(word[at]));
}

WordEncoder::WordEncoder(const Bpe& bpe) : bpe_(&bpe) {}

void WordEncoder::encode(std::string_view word, std::vector<int32_t>& tokens) {
  if (word.size() <= sizeof(Remembered::text)) {
    recall_or_merge(word, tokens);
    return;
  }
  // Without a pre-tokenizer, a whole document is one word. Its parts can be remembered.
  std::size_t begin = 0;
  for (std::size_t end = 1; end <= word.size(); ++end) {
    if (end < word.size() && !bpe_->splits_at(word, end)) continue;
    recall_or_merge(word.substr(begin, end - begin), tokens);
    begin = end;
  }
}

void WordEncoder::recall_or_merge(std::string_view word, std::vector<int32_t>& tokens) {
  if (word.size() == 1 && bpe_->byte_level) {
    if (const int32_t token = bpe_->byte_tokens[static_cast<uint8_t>(word[0])]; token != kNoToken) {
      tokens.push_back(token);
      return;
    }
  }
  if (words_.empty()) words_.resize(kRememberedWords);
  Remembered& known = words_[std::hash<std::string_view>()(word) % kRememberedWords];
  if (std::string_view(known.text.data(), known.length) == word) {
    for (std::size_t i = 0; i < known.count; ++i) tokens.push_back(known.tokens[i]);
    return;
  }
  const auto first = std::ssize(tokens);
  const auto& whole_words = bpe_->whole_words;
  const auto whole = whole_words.empty() ? whole_words.end() : whole_words.find(std::string(word));
  if (whole == whole_words.end()) {
    merge(word, tokens);
  } else {
    tokens.push_back(whole->second);
  }
  const auto count = std::ssize(tokens) - first;
  if (word.size() > known.text.size() || count > std::ssize(known.tokens)) return;
  known.length = static_cast<uint8_t>(word.copy(known.text.data(), word.size()));
  known.count = static_cast<uint8_t>(count);
  std::copy(tokens.begin() + first, tokens.end(), known.tokens.begin());
}

void WordEncoder::add_symbol(int32_t token) {
  const auto index = static_cast<int32_t>(symbols_.size());
  if (index > 0) symbols_.back().next = index;
  symbols_.push_back({token, index - 1, kNone});
}

bool WordEncoder::add_symbols_of(std::string_view unit) {
  const auto token_of = [this](char byte) { return bpe_->byte_tokens[static_cast<uint8_t>(byte)]; };
  if (std::any_of(unit.begin(), unit.end(), [&](char byte) { return token_of(byte) == kNoToken; }))
    return false;
  for (const char byte : unit) add_symbol(token_of(byte));
  return true;
}

/// Follows Hugging Face's tokenizers, which hold an unknown token back until a character that has
/// a token of its own, or the word's end.
void WordEncoder::start_symbols(std::string_view word) {
  symbols_.clear();
  bool holds_unknown = false;
  for (std::size_t length = 1; !word.empty(); word.remove_prefix(length)) {
    int32_t token = bpe_->byte_tokens[static_cast<uint8_t>(word[0])];
    if (!bpe_->byte_level) {
      const Character character = first_character(word);
      const auto found = bpe_->character_tokens.find(character.code);
      token = character.valid && found != bpe_->character_tokens.end() ? found->second : kNoToken;
      length = character.length;
    }
    if (token != kNoToken) {
      if (std::exchange(holds_unknown, false)) add_symbol(bpe_->unknown);
      add_symbol(token);
    } else if (add_symbols_of(word.substr(0, length))) {
      continue;
    } else if (bpe_->unknown != kNoToken) {
      if (std::exchange(holds_unknown, true) && !bpe_->fuse_unknown) add_symbol(bpe_->unknown);
    } else if (!std::exchange(has_left_out_, true)) {
      notice_once("the tokenizer has no token for \"" + escaped(word.substr(0, length)) +
                  "\"; all that has none is left out, as Hugging Face's tokenizers do");
    }
  }
  if (holds_unknown) add_symbol(bpe_->unknown);
}

const Bpe::Merge* WordEncoder::merge_at(int32_t left) const {
  if (left == kNone || symbols_[left].next == kNone) return nullptr;
  const auto found =
      bpe_->merges.find(Bpe::pair_of(symbols_[left].token, symbols_[symbols_[left].next].token));
  return found == bpe_->merges.end() ? nullptr : &found->second;
}

/// Merges the pair of the lowest rank, leftmost first, until none is left. With the symbols in a
/// list and their pairs in a heap, a word of n bytes takes n log n.
void WordEncoder::merge(std::string_view word, std::vector<int32_t>& tokens) {
  start_symbols(word);
  if (symbols_.empty()) return;
  const auto offer = [this](int32_t left) {
    if (const Bpe::Merge* merge = merge_at(left)) {
      queue_.push_back(Bpe::pair_of(merge->rank, left));
      std::push_heap(queue_.begin(), queue_.end(), std::greater());
    }
  };
  for (int32_t i = 0; i < std::ssize(symbols_); ++i) offer(i);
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
