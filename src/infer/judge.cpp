#include "infer/judge.h"

#include "infer/completion.h"
#include "system/json.h"
#include "tokenizer/channels.h"
#include "tokenizer/reasoning.h"

namespace kiln {
namespace {

/// The text after any reasoning. An answer whose reasoning never ends has none.
std::string content_of(const std::string& text, const std::string& prompt_end,
                       const std::optional<ChatTemplate>& chat) {
  if (chat && chat->has_channels()) return final_text(text);
  const ReasoningMarks* marks = chat ? chat->reasoning_marks() : nullptr;
  if (marks == nullptr) return text;
  if (const std::size_t end = text.rfind(marks->close); end != std::string::npos)
    return text.substr(end + marks->close.size());
  const std::string whole = prompt_end + text;
  const std::size_t start = whole.rfind(marks->open);
  return start == std::string::npos || whole.find(marks->close, start) != std::string::npos ? text
                                                                                            : "";
}

}  // namespace

Judge::Judge(const GrpoSettings& settings, const Tokenizer& tokenizer) {
  for (const std::string& spec : settings.rewards)
    rewards_.emplace_back(spec, settings.max_tokens, settings.functions.get());
  if (!rewards_.empty() && !tokenizer.chat_templates().empty()) chat_.emplace(tokenizer);
}

void Judge::check(const Examples& problems) const {
  for (int64_t i = 0; i < problems.size(); ++i) {
    try {
      for (const Reward& reward : rewards_) reward.check(problems.problems[i]);
    } catch (const InputError& error) {
      reject("{}: {}", problems.origins[i].place(), error.what());
    }
  }
}

Attempt Judge::attempt(const Examples& problems, int64_t problem, const std::string& text,
                       std::vector<int32_t> ids) const {
  constexpr std::size_t kTokensOfMarks = 32;
  const std::span<const int32_t> prompt = problems.prompt_of(problem);
  const std::string prompt_end =
      problems.tokenizer.decode(prompt.last(std::min(prompt.size(), kTokensOfMarks)));
  return {problems.problems[problem], text, content_of(text, prompt_end, chat_), std::move(ids)};
}

std::vector<Scores> Judge::parts_of(std::span<const Attempt> attempts) const {
  std::vector<Scores> parts(attempts.size());
  for (const Reward& reward : rewards_) {
    const Scores scores = reward.of(attempts);
    for (std::size_t i = 0; i < parts.size(); ++i) parts[i].push_back(scores[i]);
  }
  return parts;
}

std::optional<double> Judge::total_of(const Scores& parts) const {
  std::optional<double> total;
  for (std::size_t i = 0; i < rewards_.size(); ++i) {
    if (const std::optional<double>& part = parts[i])
      total = total.value_or(0) + rewards_[i].weight() * *part;
  }
  return total;
}

std::string last_answer_of(const Examples& examples, int64_t example) {
  const std::span<const int32_t> ids = examples.ids_of(example);
  const Span answer = examples.last_answer(example);
  Completion written(examples.tokenizer, {.prompt = {ids.begin(), ids.begin() + answer.first},
                                          .max_tokens = kNoTokenLimit,
                                          .stop_tokens = examples.tokenizer.stop_tokens()});
  for (int64_t t = answer.first; t < answer.end(); ++t) written.add({ids[t]});
  written.end(Finish::kStop);
  return written.take().text;
}

Examples last_turns_as_problems(const Examples& examples) {
  std::optional<ChatTemplate> chat;
  if (!examples.tokenizer.chat_templates().empty()) chat.emplace(examples.tokenizer);
  Examples problems{examples.tokenizer};
  for (int64_t i = 0; i < examples.size(); ++i) {
    if (!examples.ends_record(i) || examples.is_cut[i] != 0) continue;
    const Span answer = examples.last_answer(i);
    const std::span<const int32_t> ids = examples.ids_of(i).first(answer.end());
    std::vector<uint8_t> scored(answer.first, 0);
    scored.resize(ids.size(), 1);
    problems.add(ids, scored, INT64_MAX, examples.origins[i]);
    const std::string prompt = examples.tokenizer.decode(ids.first(answer.first));
    const std::string expected = content_of(last_answer_of(examples, i), prompt, chat);
    problems.problems.push_back(
        {prompt, expected, to_line({{"prompt", prompt}, {"answer", expected}})});
  }
  return problems;
}

}  // namespace kiln
