#include "tokenizer/pretokenizer.h"

#include <algorithm>
#include <span>

#include "system/utf8.h"

namespace kiln {
namespace {

using Split = Pretokenizer::Split;
using Metaspace = Pretokenizer::Metaspace;

/// Whether a segment, which is a match or the text between two, joins the segment before it.
bool joins(Split::Behavior behavior, bool after_match, bool is_match) {
  switch (behavior) {
    case Split::Behavior::kMergedWithPrevious:
      return is_match && !after_match;
    case Split::Behavior::kMergedWithNext:
      return after_match && !is_match;
    case Split::Behavior::kContiguous:
      return is_match == after_match;
    default:
      return false;
  }
}

void split_by(const Split& split, std::string_view text, const Pretokenizer::WordSink& sink) {
  std::size_t begin = 0;  // The piece that is still growing is [begin, end).
  std::size_t end = 0;
  bool after_match = false;
  const auto finish_piece = [&] {
    if (begin < end) sink(text.substr(begin, end - begin));
    begin = end;
  };
  const auto add_segment = [&](std::size_t until, bool is_match) {
    if (!joins(split.behavior, after_match, is_match)) finish_piece();
    end = until;
    if (is_match && split.behavior == Split::Behavior::kRemoved) begin = end;
    after_match = is_match;
  };
  Regex::Matches matches(split.pattern, text);
  while (const std::optional<Regex::Match> match = matches.next()) {
    if (match->begin > end) add_segment(match->begin, split.invert);
    add_segment(match->end, !split.invert);
  }
  if (end < text.size()) add_segment(text.size(), split.invert);
  finish_piece();
}

std::string with_spaces_marked(const Metaspace& step, std::string_view text, TextPlace place) {
  const bool prepends =
      step.prepend == Metaspace::Prepend::kFirst
          ? place == TextPlace::kStart
          : step.prepend == Metaspace::Prepend::kAlways && place != TextPlace::kContinued;
  std::string marked;
  if (prepends && !text.starts_with(' ') && !text.starts_with(step.replacement))
    marked = step.replacement;
  for (std::size_t space = 0; (space = text.find(' ')) != std::string_view::npos;) {
    marked.append(text.substr(0, space)).append(step.replacement);
    text.remove_prefix(space + 1);
  }
  return marked += text;
}

void run_steps(std::span<const Pretokenizer::Step> steps, std::string_view text, TextPlace place,
               const Pretokenizer::WordSink& sink) {
  std::string marked;
  for (; !steps.empty() && std::holds_alternative<Metaspace>(steps[0]); steps = steps.subspan(1))
    text = marked = with_spaces_marked(std::get<Metaspace>(steps[0]), text, place);
  if (steps.empty()) {
    sink(text);
  } else if (steps.size() == 1) {
    split_by(std::get<Split>(steps[0]), text, sink);
  } else {
    split_by(std::get<Split>(steps[0]), text, [&](std::string_view piece) {
      run_steps(steps.subspan(1), piece, piece.data() == text.data() ? place : TextPlace::kInside,
                sink);
    });
  }
}

}  // namespace

void Pretokenizer::split(std::string_view text, TextPlace place, const WordSink& sink) const {
  if (!text.empty()) run_steps(steps, text, place, sink);
}

std::size_t last_word_end(std::string_view text, std::size_t from, const CutFilter& allows) {
  // Llama 3's and Qwen's patterns join a newline to the punctuation before it, so only a space ends
  // that. Hangul's jamo are left out because NFC joins them to the letter before.
  static const Regex last_of_word(
      R"((?![\x{1100}-\x{11ff}])[\p{L}\p{N}](?=[\p{White_Space}\p{P}])|[\p{P}\p{S}](?= ))");
  // Windows go back from the end, and overlap by two characters.
  constexpr std::size_t kWindow = 256;
  constexpr std::size_t kOverlap = 8;
  for (std::size_t end = text.size(); end > from;) {
    const std::size_t begin = end - std::min(end, kWindow);
    std::size_t cut = 0;
    Regex::Matches matches(last_of_word, text.substr(begin, end - begin));
    while (const std::optional<Regex::Match> match = matches.next()) {
      const std::size_t at = begin + match->end;
      if (at >= from && allows(last_character(text.substr(0, at)),
                               text.substr(at, first_character(text.substr(at)).length)))
        cut = at;
    }
    if (cut > 0 || begin == 0) return cut;
    end = begin + kOverlap;
  }
  return 0;
}

std::size_t last_word_boundary(std::string_view text, std::size_t from, bool only_at_spaces) {
  return last_word_end(text, from, [&](std::string_view, std::string_view after) {
    return !only_at_spaces || after.find_first_of(" \t\r\n") == 0;
  });
}

}  // namespace kiln
