#include "tokenizer/turn_format.h"

#include <algorithm>
#include <set>

#include "tokenizer/origins.h"
#include "tokenizer/special_tokens.h"

namespace kiln {
namespace {

std::vector<Speller> spellers_for(const ChatRenderer& renderer, const Tokenizer& tokenizer,
                                  const ReasoningMarks* marks, const ChatEncoder::Pieces& sample) {
  std::set<int32_t> in_sample;
  for (const ChatEncoder::Found& token : sample.tokens) in_sample.insert(token.id);
  std::vector<Speller> spellers(tokenizer.vocab(), Speller::kAnyone);
  for (const AddedToken& token : special_tokens_in(tokenizer)) {
    const bool is_reasoning_mark =
        marks != nullptr && (marks->open.starts_with(token.text) || marks->close == token.text);
    if (has_role(token, tokenizer) || (in_sample.contains(token.id) && !is_reasoning_mark)) {
      spellers[token.id] = Speller::kTemplate;
    } else if (renderer.mentions(token.text)) {
      spellers[token.id] = Speller::kTemplateOrAssistant;
    }
  }
  return spellers;
}

}  // namespace

TurnFormat turn_format(const ChatRenderer& renderer, const ChatEncoder& encoder,
                       const Tokenizer& tokenizer) {
  const std::vector<Message> sample{
      {"user", "One"}, {"assistant", "Two"}, {"user", "Three"}, {"assistant", "Four"}};
  const jinja::Text whole = renderer.render({sample}, false);
  const ChatEncoder::Pieces pieces = encoder.split(whole);
  // A turn ends with the first special token between its text and the next message's.
  const auto token_after = [&](std::size_t number) -> std::optional<int32_t> {
    const std::size_t from = end_of_messages(whole, number, number);
    const std::size_t to = start_of_messages(whole, number + 1);
    for (const auto& [span, id] : pieces.tokens) {
      if (from > 0 && span.begin >= from && span.end <= to && tokenizer.vocabulary().special[id])
        return id;
    }
    return std::nullopt;
  };
  TurnFormat format{token_after(4), tokenizer.stop_tokens(), ReasoningMarks::of(renderer)};
  // Some templates, such as GLM's, leave it to the next message to end a turn.
  if (!format.end_of_turn) format.end_of_turn = token_after(2);
  std::vector<int32_t>& stops = format.stop_tokens;
  if (format.end_of_turn && !std::binary_search(stops.begin(), stops.end(), *format.end_of_turn))
    stops.insert(std::lower_bound(stops.begin(), stops.end(), *format.end_of_turn),
                 *format.end_of_turn);
  format.spellers = spellers_for(renderer, tokenizer, format.reasoning, pieces);
  return format;
}

}  // namespace kiln
