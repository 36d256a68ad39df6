#include "infer/exact_match.h"

#include <algorithm>

#include "core/check.h"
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
    const std::span<const uint8_t> scored = examples.scored_of(i);
    const auto last = std::find(scored.rbegin(), scored.rend(), 1);
    const int64_t end = scored.rend() - last;
    const int64_t start = std::max<int64_t>(scored.rend() - std::find(last, scored.rend(), 0), 1);
    // The same text may be spelled with more tokens.
    requests.push_back({{ids.begin(), ids.begin() + start},
                        2 * (end - start) + 8,
                        greedy,
                        tokenizer.stop_tokens()});
    Completion expected(tokenizer, requests.back());
    for (int64_t t = start; t < end; ++t) expected.add({ids[t]});
    expected.end(Finish::kStop);
    answers.push_back(expected.take().text);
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
