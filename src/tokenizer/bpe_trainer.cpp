#include "tokenizer/bpe_trainer.h"

#include <queue>
#include <utility>

#include "system/status_line.h"
#include "tokenizer/hf_folder.h"
#include "tokenizer/hf_tokenizer.h"

namespace kiln {
namespace {

/// The distinct words as linked lists of tokens, with the places of each pair of neighbours. A
/// merge visits only the places of its pair, so training takes time in proportion to the words'
/// bytes, however long one word is.
class PairCounts {
 public:
  void add_word(std::string_view word, int64_t count) {
    if (symbols_.size() + word.size() > INT32_MAX)
      reject("the text has over 2 GiB of distinct words; train on a part of it");
    for (std::size_t i = 0; i < word.size(); ++i) {
      const auto at = static_cast<int32_t>(symbols_.size());
      symbols_.push_back({count, static_cast<uint8_t>(word[i]), i > 0 ? at - 1 : kEnd,
                          i + 1 < word.size() ? at + 1 : kEnd});
      if (i > 0) add_pair_at(at - 1);
    }
  }

  /// The most frequent pair, and of those the one with the lowest ids. Nothing if none is left.
  std::optional<uint64_t> best_pair() {
    for (const uint64_t pair : std::exchange(new_pairs_, {})) offer(pair);
    // A pair's count only falls once it is offered, so an entry that is still right is the best.
    while (!queue_.empty()) {
      const auto [count, inverted] = queue_.top();
      queue_.pop();
      if (pairs_.at(~inverted).count == count) return ~inverted;
      offer(~inverted);
    }
    return std::nullopt;
  }

  /// Places are listed from left to right, so "aaa" becomes "aa" and "a", as in encoding.
  void merge(uint64_t pair, int32_t token) {
    for (const int32_t at : std::exchange(pairs_.at(pair).places, {})) {
      Symbol& symbol = symbols_[at];
      if (symbol.next == kEnd || pair_at(at) != pair) continue;
      remove_pair_at(symbol.previous);
      remove_pair_at(symbol.next);
      symbol.token = token;
      symbol.next = std::exchange(symbols_[symbol.next].next, kEnd);
      if (symbol.next != kEnd) {
        symbols_[symbol.next].previous = at;
        add_pair_at(at);
      }
      if (symbol.previous != kEnd) add_pair_at(symbol.previous);
    }
    pairs_.erase(pair);
  }

 private:
  static constexpr int32_t kEnd = -1;

  struct Symbol {
    int64_t count;  ///< Of its word.
    int32_t token, previous, next;
  };
  struct Pair {
    int64_t count = 0;
    std::vector<int32_t> places;  ///< Of its left symbol. Some no longer hold the pair.
  };

  [[nodiscard]] uint64_t pair_at(int32_t at) const {
    return Bpe::pair_of(symbols_[at].token, symbols_[symbols_[at].next].token);
  }

  void add_pair_at(int32_t at) {
    const auto [entry, is_new] = pairs_.try_emplace(pair_at(at));
    if (is_new) new_pairs_.push_back(entry->first);
    entry->second.count += symbols_[at].count;
    entry->second.places.push_back(at);
  }

  void remove_pair_at(int32_t at) {
    if (at != kEnd && symbols_[at].next != kEnd) pairs_.at(pair_at(at)).count -= symbols_[at].count;
  }

  void offer(uint64_t pair) {
    if (const int64_t count = pairs_.at(pair).count; count > 0) {
      queue_.emplace(count, ~pair);
    } else {
      pairs_.erase(pair);
    }
  }

  std::vector<Symbol> symbols_;
  std::unordered_map<uint64_t, Pair> pairs_;
  std::vector<uint64_t> new_pairs_;
  /// Counts, each with its pair inverted so that lower ids come first.
  std::priority_queue<std::pair<int64_t, uint64_t>> queue_;
};

}  // namespace

BpeTrainer::BpeTrainer()
    : words_{{Pretokenizer::Split{Regex::from_oniguruma(kGpt2Pattern, "GPT-2")}}} {}

void BpeTrainer::count(std::string_view text) {
  words_.split(text, TextPlace::kStart, [this](std::string_view word) {
    if (word.size() == 1) return;
    if (const auto found = counts_.find(word); found != counts_.end()) {
      ++found->second;
    } else {
      counts_.emplace(word, 1);
    }
  });
}

void BpeTrainer::absorb(BpeTrainer other) {
  counts_.merge(other.counts_);  // This leaves behind the words that both have.
  for (const auto& [word, count] : other.counts_) counts_.at(word) += count;
}

Tokenizer BpeTrainer::train(int64_t vocab) const {
  PairCounts pairs;
  for (const auto& [word, count] : counts_) pairs.add_word(word, count);
  std::vector<std::string> names;
  while (std::ssize(names) < kSmallestVocab - 1)
    names.push_back(byte_level_name(std::string(1, static_cast<char>(names.size()))));
  ParsedJson merges = ParsedJson::array();
  StatusLine status;
  while (std::ssize(names) < vocab - 1) {
    const std::optional<uint64_t> pair = pairs.best_pair();
    if (!pair) break;
    pairs.merge(*pair, static_cast<int32_t>(names.size()));
    const std::string& left = names[*pair >> 32U];
    const std::string& right = names[static_cast<uint32_t>(*pair)];
    merges.push_back(fmt::format("{} {}", left, right));
    names.push_back(left + right);
    status.update(fmt::format("merging: {} of {} tokens", names.size(), vocab));
  }
  names.emplace_back(kEndOfText);
  ParsedJson ids = ParsedJson::object();
  for (std::size_t id = 0; id < names.size(); ++id) ids[names[id]] = id;
  ParsedJson json = byte_level_json(std::move(ids), std::move(merges));
  json["added_tokens"].push_back(added_token_json(kEndOfText, std::ssize(names) - 1, true));
  return Tokenizer(read_hf_json(json.dump() + "\n", "the new tokenizer"));
}

}  // namespace kiln
