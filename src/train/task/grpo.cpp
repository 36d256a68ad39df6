#include "train/task/grpo.h"
#include <algorithm>
#include <numeric>
#include "system/json.h"

namespace kiln {
namespace {

constexpr PreferenceLoss kSampledLoss{PreferenceKind::kSampled};

/// An answer's share is its advantage over the divisor. The sampler's kernels round otherwise than
/// the trainer's, so as in TRL its loss is weighed by the ratio of their two probabilities.
class GrpoObjective final : public Objective {
 public:
  [[nodiscard]] bool takes_pairs() const override { return true; }
  [[nodiscard]] bool shares_prefixes() const override { return true; }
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

class GrpoTask final : public Task {
 public:
  GrpoTask(const TaskContext& context, const ExampleSets& sets, const GrpoSettings& settings)
      : sets_(sets),
        settings_(settings),
        rollouts_(context, sets, settings),
        judge_(settings, sets.train.tokenizer) {}

  Batch batch(int64_t step) override {
    step_ = step;
    kept_ = drawn_ = rollouts_.sample(sets_.train, rollouts_.own_draws(step), 1, &judge_);
    for (int64_t round = 1; round <= settings_.resample; ++round) replace_silent_groups(round);
    return {};
  }

  Batch joined(Batch /*own*/) override {
    const std::vector<Rollout> drawn = rollouts_.gathered(std::move(drawn_));
    const std::vector<Rollout> kept =
        settings_.resample > 0 ? rollouts_.gathered(std::move(kept_)) : drawn;
    const Metrics metrics = metrics_of(drawn);
    set_metrics(step_, metrics);
    const std::vector<double> shares = shares_of(kept);
    watch_for_silence(std::ranges::none_of(shares, std::identity()), metrics, drawn[0]);
    return rollouts_.packed(kept, shares);
  }

  StepScore validate() override {
    const double reward = moments_of(totals_of(rollouts_.sample_validation(0, &judge_))).mean;
    return {-reward, {{"reward", reward}}};
  }

 private:
  [[nodiscard]] Scores totals_of(const std::vector<Rollout>& answers) const {
    Scores totals;
    for (const Rollout& answer : answers) totals.push_back(judge_.total_of(answer.rewards));
    return totals;
  }

  /// The first answer of each group whose answers all have one reward.
  [[nodiscard]] std::vector<int64_t> silent_groups(const std::vector<Rollout>& answers) const {
    const std::vector<std::optional<double>> totals = totals_of(answers);
    std::vector<int64_t> firsts;
    for (int64_t first = 0; first < std::ssize(totals); first += settings_.group) {
      if (moments_of(std::span(totals).subspan(first, settings_.group)).deviation == 0)
        firsts.push_back(first);
    }
    return firsts;
  }

  /// DAPO's dynamic sampling.
  void replace_silent_groups(int64_t round) {
    const std::vector<int64_t> silent = silent_groups(kept_);
    if (silent.empty()) return;
    const std::vector<Rollouts::Draw> all = rollouts_.own_draws(step_, round);
    std::vector<Rollouts::Draw> draws;
    for (const int64_t first : silent)
      std::copy_n(all.begin() + first, settings_.group, std::back_inserter(draws));
    const std::vector<Rollout> fresh = rollouts_.sample(sets_.train, draws, 1, &judge_);
    for (int64_t i = 0; i < std::ssize(silent); ++i)
      std::copy_n(fresh.begin() + i * settings_.group, settings_.group, kept_.begin() + silent[i]);
  }

  [[nodiscard]] std::vector<double> shares_of(const std::vector<Rollout>& answers) const {
    const auto counted_tokens = [&](const Rollout& each) {
      return settings_.masks_truncated && each.is_cut ? 0 : std::ssize(each.ids);
    };
    int64_t all_tokens = 0;
    for (const Rollout& each : answers) all_tokens += counted_tokens(each);
    std::vector<double> shares = advantages_of(totals_of(answers), settings_);
    for (std::size_t i = 0; i < answers.size(); ++i) {
      const int64_t own = counted_tokens(answers[i]);
      const int64_t divisor =
          settings_.loss_type == LossType::kDapo
              ? all_tokens
              : std::ssize(answers) *
                    (settings_.loss_type == LossType::kDrGrpo ? settings_.max_tokens : own);
      shares[i] = own == 0 ? 0 : shares[i] / static_cast<double>(divisor);
    }
    return shares;
  }

  [[nodiscard]] Metrics metrics_of(const std::vector<Rollout>& answers) const {
    Metrics metrics{{"reward", moments_of(totals_of(answers)).mean}};
    const std::vector<Reward>& rewards = judge_.rewards();
    for (std::size_t i = 0; i < rewards.size() && rewards.size() > 1; ++i) {
      std::vector<std::optional<double>> parts(answers.size());
      std::ranges::transform(answers, parts.begin(),
                             [i](const Rollout& each) { return each.rewards[i]; });
      metrics.emplace_back(fmt::format("reward_{}_{}", i + 1, rewards[i].kind()),
                           moments_of(parts).mean);
    }
    metrics.emplace_back("no_signal", static_cast<double>(silent_groups(answers).size()) /
                                          static_cast<double>(settings_.prompts));
    std::ranges::copy(length_metrics(answers), std::back_inserter(metrics));
    return metrics;
  }

  /// Later in a run, silence may only mean that the model has learned its task.
  void watch_for_silence(bool is_silent, const Metrics& metrics, const Rollout& example) {
    constexpr int64_t kMostSilentSteps = 10;
    had_signal_ = had_signal_ || !is_silent || step_ - silent_steps_ >= kMostSilentSteps;
    if (had_signal_ || ++silent_steps_ < kMostSilentSteps) return;
    const auto metric = [&](const char* name) {
      return std::ranges::find(metrics, name, &Metrics::value_type::first)->second;
    };
    TextDecoder decoder(sets_.train.tokenizer);
    reject(
        "in {} steps, no answer could be told from the others to its prompt, so there is nothing "
        "to learn from. The mean reward is {:.3g}, {:.0f}% of the answers are cut off at "
        "--max-tokens, and one of them is {}. Try problems that the model solves at times, a "
        "reward for partial answers, or fine-tuning first",
        kMostSilentSteps, metric("reward"), 100 * metric("truncated"),
        excerpt(ParsedJson(decoder.push(example.ids))));
  }

  const ExampleSets& sets_;
  GrpoSettings settings_;
  Rollouts rollouts_;
  Judge judge_;
  int64_t step_ = 0;
  std::vector<Rollout> drawn_, kept_;  ///< This rank's answers, before and after resampling.
  int64_t silent_steps_ = 0;
  bool had_signal_ = false;
};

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

std::unique_ptr<Task> grpo_task(const TaskContext& context, const ExampleSets& sets,
                                const GrpoSettings& settings) {
  return std::make_unique<GrpoTask>(context, sets, settings);
}

}  // namespace kiln
