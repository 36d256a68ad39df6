#include "train/task/grpo.h"
#include <algorithm>
#include <numeric>
#include "core/host_tensor.h"
#include "core/random.h"
#include "infer/batch_generator.h"
#include "ops/cross_entropy.h"
#include "system/json.h"
#include "system/progress_counter.h"
#include "tokenizer/channels.h"
#include "tokenizer/reasoning.h"
#include "train/task/preferences.h"

namespace kiln {
namespace {

constexpr PreferenceLoss kSampledLoss{PreferenceKind::kSampled};

/// An answer's share is its advantage over the divisor. The sampler's kernels round otherwise than
/// the trainer's, so as in TRL its loss is weighed by the ratio of their two probabilities.
class GrpoObjective final : public Objective {
 public:
  [[nodiscard]] bool takes_pairs() const override { return true; }
  [[nodiscard]] bool leaves_rows_empty() const override { return true; }
  void weigh(const Batch& /*batch*/) const override {}

  [[nodiscard]] Tensor backward(Executor& executor, const Weights& w, const Batch& batch,
                                const Tensor& hidden, const Tensor& losses,
                                const Pass& pass) const override {
    return pair_loss_backward(executor, w, batch, hidden, losses, pass, kSampledLoss);
  }

  [[nodiscard]] StepScore score(const Batch& batch, const Tensor& losses) const override {
    const PairPlanes& planes = batch.pairs;
    double loss = 0;
    double gap = 0;
    double count = 0;
    for (const auto& [tokens, chosen, rejected, reference] : planes.pairs_in(losses)) {
      const double of_token = planes.shares.as<float>()[tokens.first] *
                              kSampledLoss.of(chosen, rejected, reference).loss;
      for (int64_t i = tokens.first; i < tokens.end(); ++i) {
        if (planes.sides.as<float>()[i] == 0) continue;
        loss += of_token;
        gap += std::abs(losses.as<float>()[i] + planes.references.as<float>()[i]);
        ++count;
      }
    }
    return {loss, {{"sampler_gap", gap / std::max(count, 1.0)}}};
  }
};

struct Moments {
  double mean = 0, deviation = 0;
};

/// The deviation divides by one less than their number.
Moments moments_of(std::span<const std::optional<double>> rewards) {
  std::vector<double> given;
  for (const std::optional<double>& reward : rewards) {
    if (reward) given.push_back(*reward);
  }
  // Equal rewards must give exactly 0, whatever the rounding of their sum.
  if (std::ranges::adjacent_find(given, std::not_equal_to()) == given.end())
    return {given.empty() ? 0 : given[0]};
  const auto count = static_cast<double>(given.size());
  const double mean = std::accumulate(given.begin(), given.end(), 0.0) / count;
  double squares = 0;
  for (const double reward : given) squares += (reward - mean) * (reward - mean);
  return {mean, std::sqrt(squares / (count - 1))};
}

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

int64_t longest_sequence(const Examples& problems, const GrpoSettings& settings, int64_t seq) {
  int64_t longest = 0;
  for (int64_t i = 0; i < problems.size(); ++i)
    longest = std::max(longest, std::ssize(problems.prompt_of(i)));
  return std::min(longest + settings.max_tokens - 1, seq);
}

}  // namespace

std::shared_ptr<const Objective> grpo_objective() { return std::make_shared<GrpoObjective>(); }

std::vector<double> advantages_of(const std::vector<std::optional<double>>& rewards,
                                  const GrpoSettings& settings) {
  constexpr double kEpsilon = 1e-4;
  const Moments of_batch = moments_of(rewards);
  std::vector<double> advantages;
  for (int64_t first = 0; first < std::ssize(rewards); first += settings.group) {
    const auto group = std::span(rewards).subspan(first, settings.group);
    const Moments own = moments_of(group);
    const double deviation =
        settings.scale == RewardScale::kGroup ? own.deviation : of_batch.deviation;
    for (const std::optional<double>& reward : group)
      advantages.push_back((reward.value_or(own.mean) - own.mean) /
                           (settings.scale == RewardScale::kNone ? 1 : deviation + kEpsilon));
  }
  return advantages;
}

int64_t most_rows(const Examples& problems, const GrpoSettings& settings, int64_t seq) {
  return ceil_div(settings.prompts * settings.group,
                  seq / longest_sequence(problems, settings, seq));
}

struct Rollouts::Answer {
  std::span<const int32_t> prompt;
  CompletionPart written;
  std::vector<std::optional<double>> parts{};  ///< By reward.
  std::optional<double> reward{};
};

Rollouts::Rollouts(Executor& executor, const Weights& weights, const Examples& problems,
                   const GrpoSettings& settings, const BatchShare& share)
    : executor_(executor),
      weights_(weights),
      problems_(problems),
      settings_(settings),
      share_(share) {
  for (const std::string& spec : settings.rewards) rewards_.emplace_back(spec, settings.max_tokens);
  if (!problems.tokenizer.chat_templates().empty() && !executor.dry())
    chat_.emplace(problems.tokenizer);
}

std::vector<Rollouts::Answer> Rollouts::answer(const Examples& problems,
                                               const std::vector<int64_t>& indices,
                                               float temperature, int64_t first_sample) const {
  constexpr int64_t kMostAtOnce = 256;
  constexpr std::size_t kTokensOfMarks = 32;
  const Tokenizer& tokenizer = problems.tokenizer;
  // The cache takes the memory that the step's activations have left.
  BatchGenerator generator(executor_, weights_, tokenizer.vocab(),
                           {.sequences = std::min(settings_.prompts * settings_.group, kMostAtOnce),
                            .longest = longest_sequence(problems, settings_, share_.seq)});
  if (executor_.dry()) return {};
  std::vector<CompletionRequest> requests;
  for (const int64_t index : indices) {
    const std::span<const int32_t> prompt = problems.prompt_of(index);
    // The model's own sampling values do not apply, since the loss is for its whole distribution.
    requests.push_back(
        {.prompt = {prompt.begin(), prompt.end()},
         .max_tokens = settings_.max_tokens,
         .sampler = {.sampling = {temperature}, .seed = share_.seed, .sample = first_sample++},
         .stop_tokens = tokenizer.stop_tokens(),
         .logprobs = 0});
  }
  std::vector<Answer> answers;
  complete_all(generator, tokenizer, requests, [&](std::size_t i, const CompletionPart& written) {
    note_progress();
    if (written.finish == Finish::kNotFinite) fail("the model's logits are not finite; lower --lr");
    Answer& own = answers.emplace_back(Answer{problems.prompt_of(indices[i]), written});
    const std::string prompt_end =
        tokenizer.decode(own.prompt.last(std::min(own.prompt.size(), kTokensOfMarks)));
    Attempt attempt{problems.problems[indices[i]], written.text,
                    content_of(written.text, prompt_end, chat_)};
    for (const ScoredToken& token : written.tokens) attempt.ids.push_back(token.id);
    for (const Reward& reward : rewards_) {
      if (const std::optional<double> part = own.parts.emplace_back(reward.of(attempt)))
        own.reward = own.reward.value_or(0) + reward.weight() * *part;
    }
  });
  return answers;
}

Rollouts::Metrics Rollouts::metrics_of(const std::vector<Answer>& answers,
                                       const std::vector<double>& advantages) const {
  const auto mean_of = [&](const auto& value_of) {
    std::vector<std::optional<double>> values(answers.size());
    std::ranges::transform(answers, values.begin(), value_of);
    return moments_of(values).mean;
  };
  Metrics metrics{{"reward", mean_of(&Answer::reward)}};
  for (std::size_t i = 0; i < rewards_.size() && rewards_.size() > 1; ++i)
    metrics.emplace_back(fmt::format("reward_{}_{}", i + 1, rewards_[i].kind()),
                         mean_of([&](const Answer& each) { return each.parts[i]; }));
  double silent = 0;
  for (auto group = advantages.begin(); group != advantages.end(); group += settings_.group)
    silent += std::count(group, group + settings_.group, 0.0) == settings_.group ? 1 : 0;
  const double tokens =
      mean_of([](const Answer& each) { return static_cast<double>(each.written.tokens.size()); });
  const auto surprise = [](const Answer& each) {
    double sum = 0;
    for (const ScoredToken& token : each.written.tokens) sum -= token.logprob;
    return sum;
  };
  metrics.insert(metrics.end(), {{"no_signal", silent / static_cast<double>(settings_.prompts)},
                                 {"answer_tokens", tokens},
                                 {"truncated", mean_of([](const Answer& each) {
                                    return each.written.finish == Finish::kLength ? 1.0 : 0.0;
                                  })},
                                 {"entropy", mean_of(surprise) / tokens}});
  return metrics;
}

Batch Rollouts::packed(const std::vector<Answer>& answers,
                       const std::vector<double>& advantages) const {
  const auto counts = [&](const Answer& each) {
    return !settings_.masks_truncated || each.written.finish != Finish::kLength;
  };
  int64_t all_tokens = 0;
  for (const Answer& each : answers)
    all_tokens += counts(each) ? std::ssize(each.written.tokens) : 0;
  const int64_t seq = share_.seq;
  Batch batch =
      Batch::of_planes(host_tensor(Batch::planes_shape(share_.rows, seq, true, true), DType::kI32));
  // Each position starts as padding, which is a sequence of its own.
  std::ranges::fill(elements<int32_t>(batch.targets), kNoTarget);
  for (int64_t i = 0; i < batch.tokens.size(); ++i)
    batch.sequence_starts.as<int32_t>()[i] = batch.pairs.starts.as<int32_t>()[i] =
        static_cast<int32_t>(i % seq);
  int64_t at = 0;
  for (std::size_t i = 0; i < answers.size(); ++i) {
    const auto& [prompt, written, parts, reward] = answers[i];
    if (advantages[i] == 0 || !counts(answers[i])) continue;  // It has no gradient.
    const int64_t asked = std::ssize(prompt);
    const int64_t length = asked + std::ssize(written.tokens) - 1;
    if (at % seq + length > seq) at = round_up(at, seq);
    const std::array divisors{all_tokens, std::ssize(answers) * std::ssize(written.tokens),
                              std::ssize(answers) * settings_.max_tokens};
    batch.pairs.shares.as<float>()[at] = static_cast<float>(
        advantages[i] /
        static_cast<double>(divisors.at(static_cast<std::size_t>(settings_.loss_type))));
    for (int32_t t = 0; t < length; ++t) {
      batch.tokens.as<int32_t>()[at + t] = t < asked ? prompt[t] : written.tokens[t - asked].id;
      batch.positions.as<int32_t>()[at + t] = t;
      batch.sequence_starts.as<int32_t>()[at + t] = batch.pairs.starts.as<int32_t>()[at + t] =
          static_cast<int32_t>(at % seq);
      if (t + 1 < asked) continue;
      const ScoredToken& next = written.tokens[t + 1 - asked];
      batch.targets.as<int32_t>()[at + t] = next.id;
      batch.pairs.sides.as<float>()[at + t] = 1;
      batch.pairs.references.as<float>()[at + t] = static_cast<float>(next.logprob);
    }
    at += length;
  }
  return batch;
}

Batch Rollouts::batch(int64_t step) {
  constexpr int64_t kMostSilentSteps = 10;
  std::vector<int64_t> indices;
  for (int64_t i = step * settings_.prompts; i < (step + 1) * settings_.prompts; ++i) {
    const Random order(share_.seed, Purpose::kShuffle, i / problems_.size());
    indices.insert(indices.end(), settings_.group,
                   permuted(i % problems_.size(), problems_.size(), order));
  }
  const std::vector<Answer> answers = answer(problems_, indices, 1, step * std::ssize(indices));
  std::vector<std::optional<double>> rewards(answers.size());
  std::ranges::transform(answers, rewards.begin(), &Answer::reward);
  const std::vector<double> advantages = advantages_of(rewards, settings_);
  metrics_[step] = metrics_of(answers, advantages);
  Batch batch = packed(answers, advantages);
  if (silent_steps_ == step &&
      std::ranges::none_of(elements<float>(batch.pairs.shares), std::identity()))
    ++silent_steps_;
  if (silent_steps_ == kMostSilentSteps && step + 1 == kMostSilentSteps) {
    const auto metric = [&](const char* name) {
      return std::ranges::find(metrics_[step], name, &Metrics::value_type::first)->second;
    };
    reject(
        "in the first {} steps, no answer could be told from the others to its prompt, so there is "
        "nothing to learn from. The mean reward "
        "is {:.3g}, {:.0f}% of the answers are cut off at --max-tokens, and one of them is {}. Try "
        "problems that the model solves at "
        "times, a reward for partial answers, or fine-tuning first",
        kMostSilentSteps, metric("reward"), 100 * metric("truncated"),
        excerpt(ParsedJson(answers[0].written.text)));
  }
  return batch;
}

Rollouts::Metrics Rollouts::take_metrics(int64_t step) {
  return std::move(metrics_.extract(step).mapped());
}

double Rollouts::mean_reward(const Examples& problems) const {
  std::vector<int64_t> indices(problems.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::vector<std::optional<double>> rewards;
  for (const Answer& each : answer(problems, indices, 0, 0)) rewards.push_back(each.reward);
  return moments_of(rewards).mean;
}

}  // namespace kiln
