#include "tokenizer/cuts.h"

#include <algorithm>

namespace kiln {
namespace {

using Split = Pretokenizer::Split;
using Metaspace = Pretokenizer::Metaspace;

constexpr std::string_view kSpaceMark = "▁";

/// The patterns that `last_word_end` holds for.
bool splits_into_known_words(const Pretokenizer::Step& step) {
  static const std::vector<Pretokenizer::Step> known{
      Split{Regex::from_oniguruma(kGpt2Pattern, "GPT-2")},
      Split{Regex::from_oniguruma(kLlama3Pattern, "Llama 3")},
      Split{Regex::from_oniguruma(kQwenPattern, "Qwen")},
      Split{Regex::from_oniguruma(kQwen35Pattern, "Qwen3.5")}};
  return std::find(known.begin(), known.end(), step) != known.end();
}

bool is_space(const Regex& pattern) {
  static const Regex space = Regex::literal(" ");
  return pattern == space;
}

/// Whether the step splits between two characters by those two alone.
bool splits_by_character(const Pretokenizer::Step& step) {
  static const Regex mark = Regex::literal(kSpaceMark);
  static const Regex digit(R"(\p{N})");
  const auto* split = std::get_if<Split>(&step);
  return split != nullptr && !split->invert && split->behavior != Split::Behavior::kRemoved &&
         (is_space(split->pattern) || split->pattern == mark || split->pattern == digit);
}

/// Whether no step looks further than the characters beside a cut. A step that prepends must come
/// first, as it could not tell a cut from a split that another step makes there.
bool is_local(const EncodingRules& rules) {
  for (const Normalizer::Step& step : rules.normalizer.steps) {
    const auto* replace = std::get_if<Normalizer::Replace>(&step);
    if (replace != nullptr && !(is_space(replace->pattern) && replace->content == kSpaceMark))
      return false;
  }
  const std::vector<Pretokenizer::Step>& steps = rules.pretokenizer.steps;
  return std::all_of(steps.begin(), steps.end(), [&](const Pretokenizer::Step& step) {
    const auto* metaspace = std::get_if<Metaspace>(&step);
    if (metaspace == nullptr) return splits_into_known_words(step) || splits_by_character(step);
    return &step == steps.data() &&
           (metaspace->replacement == " " || metaspace->replacement == kSpaceMark);
  });
}

bool is_safe(const EncodingRules& rules, bool with_added_tokens, std::string_view before,
             std::string_view after) {
  // A character that is normalized to another may change its class.
  const std::string pair = rules.normalizer.apply(std::string(before).append(after), true);
  const std::size_t at = before.size();
  if (!pair.starts_with(before) || (after != " " && pair.substr(at) != after)) return false;
  if (with_added_tokens && (rules.added.may_touch(before.back(), after[0]) ||
                            rules.normalized_added.may_touch(before.back(), pair[at])))
    return false;
  std::vector<std::string> words;
  rules.pretokenizer.split(pair, TextPlace::kContinued,
                           [&](std::string_view word) { words.emplace_back(word); });
  if (words.size() == 2) return true;
  // Within a word, a cut would set a pattern off anew. Without one, only merges matter.
  const std::vector<Pretokenizer::Step>& steps = rules.pretokenizer.steps;
  return std::none_of(steps.begin(), steps.end(), splits_into_known_words) &&
         rules.bpe.splits_at(words.at(0), at);
}

}  // namespace

std::size_t last_safe_cut(const EncodingRules& rules, bool with_added_tokens, std::string_view text,
                          std::size_t from) {
  if (!is_local(rules)) return 0;
  return last_word_end(text, from, [&](std::string_view before, std::string_view after) {
    // The reader may yet turn CRLF into LF.
    return is_safe(rules, with_added_tokens, before, after) &&
           (after != "\r" || is_safe(rules, with_added_tokens, before, "\n"));
  });
}

}  // namespace kiln
