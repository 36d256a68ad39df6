#include "infer/exact_match.h"

#include <algorithm>

#include "core/check.h"
#include "infer/judge.h"
#include "infer/sampling_defaults.h"
#include "system/status_line.h"
#include "tokenizer/jinja/builtins.h"

namespace kiln {

Score score_exact_match(const Compute& compute, const ModelSource& model, const Examples& examples,
                        const BatchLimits& limits) {
  const Tokenizer& tokenizer = examples.tokenizer;
  // As `generate --temperature 0` does, this keeps the model's own repetition penalty.
  const SamplerSettings greedy = SamplingDefaults(tokenizer, 0).resolve({.temperature = 0});
  std::vector<CompletionRequest> requests;
  std::vector<std::string> answers;
  for (int64_t i = 0; i < examples.size(); ++i) {
    if (!examples.ends_record(i)) continue;
    if (examples.is_cut[i] != 0)
      reject("--exact-match: example {} does not fit the model's context", i + 1);
    const std::span<const int32_t> ids = examples.ids_of(i);
    const auto [start, length] = examples.last_answer(i);
    // The same text may be spelled with more tokens.
    requests.push_back(
        {{ids.begin(), ids.begin() + start}, 2 * length + 8, greedy, tokenizer.stop_tokens()});
    answers.push_back(last_answer_of(examples, i));
  }
  BatchGenerator generator(compute, model, tokenizer.vocab(), limits_for(requests, limits));
  Score score{0, std::ssize(requests)};
  StatusLine status;
  complete_all(generator, tokenizer, requests, [&](std::size_t i, const CompletionPart& answer) {
    const bool is_same =
        jinja::stripped(answer.text, true, true) == jinja::stripped(answers[i], true, true);
    score.correct += finish_reason(answer.finish) == "stop" && is_same ? 1 : 0;
    status.update(fmt::format("answering: {} of {}", i + 1, requests.size()));
  });
  return score;
}

}  // namespace kiln
