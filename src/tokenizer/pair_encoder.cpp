#include "tokenizer/pair_encoder.h"

namespace kiln {

PairEncoder::PairEncoder(Tokenizer tokenizer, SpecialTokenMode mode)
    : tokenizer_(std::move(tokenizer)),
      mode_(mode),
      control_(tokenizer_),
      encoder_(tokenizer_.encoder(mode != SpecialTokenMode::kText, "a pair")) {}

Example PairEncoder::encode(std::string_view prompt, std::string_view answer, TrainOn train_on) {
  if (mode_ == SpecialTokenMode::kAuto) {
    control_.refuse_mere_mention(prompt, "its prompt");
    control_.refuse_mere_mention(answer, "its answer");
  }
  Example example;
  encoder_.encode(prompt, example.ids);
  example.ids = tokenizer_.as_prompt(std::move(example.ids));
  const std::size_t asked = example.ids.size();
  // An answer that continues a prompt gets no leading space but its own.
  encoder_.encode(answer, example.ids, !prompt.empty());
  if (example.ids.size() == asked || example.ids.back() != tokenizer_.end_of_text())
    example.ids.push_back(tokenizer_.end_of_text());
  example.scored.resize(train_on == TrainOn::kAll ? 1 : asked, 0);
  example.scored.resize(example.ids.size(), 1);
  return example;
}

}  // namespace kiln
