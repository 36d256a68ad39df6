#include "tokenizer/encoder.h"

#include "tokenizer/cuts.h"

namespace kiln {

BpeEncoder::BpeEncoder(const EncodingRules& rules, bool special_tokens)
    : rules_(&rules), special_tokens_(special_tokens), words_(rules.bpe) {}

void BpeEncoder::encode(std::string_view text, std::vector<int32_t>& tokens, bool continues) {
  const Pretokenizer::WordSink encode_word = [&](std::string_view word) {
    words_.encode(word, tokens);
  };
  const TextPlace opening = continues ? TextPlace::kContinued : TextPlace::kStart;
  rules_->added.split(text, special_tokens_, tokens, [&](std::string_view stretch) {
    const TextPlace place = stretch.data() == text.data() ? opening : TextPlace::kInside;
    std::string normalized;
    if (!rules_->normalizer.steps.empty())
      stretch = normalized = rules_->normalizer.apply(stretch, place == TextPlace::kContinued);
    rules_->normalized_added.split(stretch, special_tokens_, tokens, [&](std::string_view part) {
      rules_->pretokenizer.split(part, part.data() == stretch.data() ? place : TextPlace::kInside,
                                 encode_word);
    });
  });
}

std::size_t BpeEncoder::last_cut(std::string_view text, std::size_t from) const {
  return last_safe_cut(*rules_, matches_added_tokens(), text, from);
}

bool BpeEncoder::matches_added_tokens() const {
  return rules_->added.any(special_tokens_) || rules_->normalized_added.any(special_tokens_);
}

}  // namespace kiln
