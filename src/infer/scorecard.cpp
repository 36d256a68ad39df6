#include "infer/scorecard.h"

#include <algorithm>

#include "core/check.h"
#include "infer/sampling_defaults.h"
#include "system/status_line.h"

namespace kiln {

std::vector<double> Scorecard::rewards() const {
  std::vector<double> given;
  for (const ScoredAnswer& answer : answers) {
    if (answer.reward) given.push_back(*answer.reward);
  }
  return given;
}

bool Scorecard::is_binary() const {
  return std::ranges::all_of(rewards(), [](double reward) { return reward == 0 || reward == 1; });
}

Interval Scorecard::reward() const {
  const std::vector<double> given = rewards();
  if (given.empty()) reject("no --reward applies to any answer of {}", model);
  return is_binary() ? interval_of_share(std::ranges::count(given, 1), std::ssize(given))
                     : interval_of_mean(given);
}

std::map<std::string, std::pair<int64_t, int64_t>> Scorecard::fields() const {
  std::map<std::string, std::pair<int64_t, int64_t>> counts;
  for (const ScoredAnswer& answer : answers) {
    for (const auto& [name, is_right] : answer.fields) {
      counts[name].first += is_right ? 1 : 0;
      ++counts[name].second;
    }
  }
  return counts;
}

std::vector<ScoredAnswer> answer_and_score(const Compute& compute, const ModelSource& model,
                                           const Examples& problems, const GrpoSettings& settings,
                                           const BatchLimits& limits) {
  const Tokenizer& tokenizer = problems.tokenizer;
  const Judge judge(settings, tokenizer);
  const bool has_json = std::ranges::count(judge.rewards(), "json", &Reward::kind) > 0;
  // As `generate --temperature 0` does, this keeps the model's own repetition penalty.
  const SamplerSettings greedy = SamplingDefaults(tokenizer, 0).resolve({.temperature = 0});
  std::vector<CompletionRequest> requests;
  for (int64_t i = 0; i < problems.size(); ++i) {
    const std::span<const int32_t> prompt = problems.prompt_of(i);
    requests.push_back(
        {{prompt.begin(), prompt.end()}, settings.max_tokens, greedy, tokenizer.stop_tokens()});
  }
  BatchGenerator generator(compute, model, tokenizer.vocab(), limits_for(requests, limits));
  std::vector<ScoredAnswer> answers;
  StatusLine status;
  complete_all(generator, tokenizer, requests, [&](std::size_t i, const CompletionPart& written) {
    std::vector<int32_t> ids(written.tokens.size());
    std::ranges::transform(written.tokens, ids.begin(), &ScoredToken::id);
    const Attempt attempt =
        judge.attempt(problems, static_cast<int64_t>(i), written.text, std::move(ids));
    ScoredAnswer& answer = answers.emplace_back(ScoredAnswer{
        written.text, finish_reason(written.finish) == "length", judge.parts_of({&attempt, 1})[0]});
    answer.reward = judge.total_of(answer.parts);
    if (has_json)
      answer.fields = compare_fields(attempt.problem.answer.value_or(""), attempt.content);
    status.update(fmt::format("answering: {} of {}", i + 1, requests.size()));
  });
  return answers;
}

std::vector<double> differences(const Scorecard& first, const Scorecard& second) {
  std::vector<double> found;
  for (std::size_t i = 0; i < first.answers.size(); ++i) {
    const std::optional<double>& own = first.answers[i].reward;
    const std::optional<double>& other = second.answers[i].reward;
    if (own && other) found.push_back(*own - *other);
  }
  return found;
}

}  // namespace kiln
