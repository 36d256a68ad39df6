#include "kiln/trainer.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "infer/rewards.h"
#include "settings/config_file.h"
#include "train/loop/trainer.h"
#include "train/plan/overview.h"

namespace kiln::lm {
namespace {

/// Copies the typed members that are set, and names each in `given`.
kiln::TrainSettings typed_settings(const TrainSettings& typed) {
  kiln::TrainSettings all;
  const auto take_any = [&]<class T>(const char* name, T& member, const T& value) {
    if (value == T()) return;
    member = value;
    all.given.insert(name);
  };
  const auto take = [&]<class T>(const char* name, T& member, const auto& value) {
    if (!value) return;
    if constexpr (std::is_assignable_v<T&, decltype(value)>) {
      member = value;
    } else {
      member = static_cast<T>(*value);
    }
    all.given.insert(name);
  };
  take_any("--model", all.model, typed.model);
  take_any("--tokenizer", all.text.tokenizer, typed.tokenizer);
  take_any("--data", all.data, typed.data);
  take_any("--val", all.val, typed.val);
  take_any("--out", all.out, typed.out);
  take_any("--resume", all.resume, typed.resume);
  take_any("--teacher", all.teacher, typed.teacher);
  take_any("--reward", all.grpo.rewards, typed.rewards);
  take("--beta", all.beta, typed.beta);
  take("--lora", all.lora.rank, typed.lora);
  take("--steps", all.steps, typed.steps);
  take("--epochs", all.epochs, typed.epochs);
  take("--batch", all.batch, typed.batch);
  take("--seq", all.seq, typed.seq);
  take("--tokens-per-step", all.tokens_per_step, typed.tokens_per_step);
  take("--lr", all.lr, typed.lr);
  take("--warmup", all.warmup, typed.warmup);
  take("--weight-decay", all.weight_decay, typed.weight_decay);
  take("--val-every", all.val_every, typed.val_every);
  take("--save-every", all.save_every, typed.save_every);
  take("--seed", all.seed, typed.seed);
  take("--device", all.compute.device, typed.device);
  take("--precision", all.compute.precision, typed.precision);
  return all;
}

/// The loop saves before it passes on an InputError, so any other becomes one, and waits in
/// `thrown`.
Scores call_reward(const RewardFunction& reward, std::span<const kiln::Attempt> attempts,
                   std::exception_ptr& thrown) try {
  std::vector<Attempt> given;
  for (const kiln::Attempt& each : attempts)
    given.push_back({each.problem.prompt, each.text, each.ids, each.problem.record});
  return reward.score(given);
} catch (...) {
  if (!thrown) thrown = std::current_exception();
  reject("the reward {} failed", reward.name);
}

void add_reward_functions(const std::vector<RewardFunction>& rewards,
                          const std::shared_ptr<std::exception_ptr>& thrown,
                          GrpoSettings& settings) {
  if (rewards.empty()) return;
  const auto functions = std::make_shared<RewardFunctions>();
  for (const RewardFunction& reward : rewards) {
    const auto is_plain = [](unsigned char c) { return isalnum(c) != 0 || c == '_'; };
    if (reward.name.empty() || !std::ranges::all_of(reward.name, is_plain) ||
        functions->by_name.contains(reward.name))
      reject(
          "a reward function needs a name of its own, of letters, digits and underscores, and not "
          "'{}'",
          reward.name);
    functions->by_name[reward.name] = [reward, thrown](std::span<const kiln::Attempt> attempts) {
      return call_reward(reward, attempts, *thrown);
    };
    const std::string spec = "function:" + reward.name;
    if (std::ranges::none_of(settings.rewards, [&](const std::string& given) {
          return given.substr(0, given.find('*')) == spec;
        }))
      settings.rewards.push_back(spec);
  }
  settings.functions = functions;
}

kiln::TrainSettings all_settings(const TrainSettings& given,
                                 const std::shared_ptr<std::exception_ptr>& thrown) {
  kiln::TrainSettings all = typed_settings(given);
  StoredFlags flags = given.flags;
  if (!given.objective.empty() && !flags.try_emplace("--objective", 1, given.objective).second)
    reject("--objective is set twice");
  for (const auto& flag : flags) {
    if (flag.first == "--gpus" || flag.first == "--dry-run")
      reject("the library's trainer has no flag {}", flag.first);
    if (flag.first != "--config" && !all.given.insert(flag.first).second)
      reject("{} is set twice", flag.first);
  }
  std::string config;
  set_flags(joined({table_of(all), {Setting::text("--config", config)}}), flags);
  if (!config.empty()) all = with_config_file(all, config);
  add_reward_functions(given.reward_functions, thrown, all.grpo);
  return all;
}

/// A log's line has null for a number that is not finite.
std::optional<double> number_in(const Json& line, const char* key) {
  if (!line.contains(key)) return std::nullopt;
  return line[key].is_number() ? line[key].get<double>() : std::nan("");
}

TrainStep step_of(const Json& line) {
  const auto number = [&](const char* key) { return number_in(line, key).value_or(0); };
  TrainStep step{line.at("step"), number("loss"),         number("grad_norm"),
                 number("lr"),    number("tokens_per_s"), number_in(line, "val_loss")};
  for (const auto& [name, value] : line.items()) {
    if (value.is_number() || value.is_null()) step.metrics[name] = number(name.c_str());
  }
  return step;
}

TrainResult result_of(const TrainingSummary& summary) {
  const TrainStep last = step_of(summary.last_line);
  TrainResult result{.model = summary.model,
                     .steps = last.step,
                     .loss = last.loss,
                     .val_loss = last.val_loss,
                     .stopped = summary.was_stopped,
                     .sample = summary.sample,
                     .step_milliseconds = summary.median_milliseconds,
                     .memory_bytes = summary.memory_bytes};
  if (const std::optional<BestModel>& best = summary.best)
    result.best = {best->folder, best->step, best->val_loss};
  return result;
}

}  // namespace

struct Trainer::State {
  explicit State(const TrainSettings& settings) : plan(plan_run(all_settings(settings, thrown))) {}

  /// The first exception of the callback or of a reward function.
  std::shared_ptr<std::exception_ptr> thrown = std::make_shared<std::exception_ptr>();
  RunPlan plan;
};

const Trainer::State& Trainer::state() const {
  if (!state_) fail("this trainer has trained already; resume the run with a new one");
  return *state_;
}

Trainer::Trainer(const TrainSettings& settings) : state_(std::make_unique<State>(settings)) {}
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

int64_t Trainer::steps() const { return state().plan.schedule.steps; }
std::string Trainer::overview() const { return overview_of(state().plan); }

TrainResult Trainer::train(const StepCallback& on_step) {
  const RunPlan& plan = state().plan;
  const std::unique_ptr<State> until_the_end = std::move(state_);
  std::exception_ptr& thrown = *until_the_end->thrown;
  const auto go_on = [&](const Json& line) {
    try {
      return !thrown && (!on_step || on_step(step_of(line)));
    } catch (...) {
      thrown = std::current_exception();
      return false;
    }
  };
  TrainingSummary summary;
  try {
    summary = kiln::Trainer(plan).train({}, go_on);
  } catch (const InputError&) {
    if (!thrown) throw;
  }
  if (thrown) std::rethrow_exception(thrown);
  return result_of(summary);
}

}  // namespace kiln::lm
