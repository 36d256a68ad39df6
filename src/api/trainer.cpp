#include "kiln/trainer.h"

#include <cmath>

#include "core/check.h"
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

kiln::TrainSettings all_settings(const TrainSettings& given) {
  kiln::TrainSettings all = typed_settings(given);
  const SettingsTable table = table_of(all);
  for (const auto& [name, values] : given.flags) {
    const Setting* setting = find_setting(table, name);
    if (setting == nullptr || name == "--gpus" || name == "--dry-run")
      reject("the library's trainer has no flag {}", name);
    const bool is_toggle = setting->type == Setting::Type::kToggle;
    if (is_toggle && !values.empty()) reject("{} takes no value", name);
    if (!is_toggle && (values.empty() || (values.size() > 1 && !setting->takes_list())))
      reject("{} has {} values", name, values.size());
    if (!all.given.insert(name).second) reject("{} is set twice", name);
    setting->set(is_toggle ? Setting::Values{"true"} : values);
  }
  return all;
}

/// A log's line has null for a number that is not finite.
std::optional<double> number_in(const Json& line, const char* key) {
  if (!line.contains(key)) return std::nullopt;
  return line[key].is_number() ? line[key].get<double>() : std::nan("");
}

TrainStep step_of(const Json& line) {
  const auto number = [&](const char* key) { return number_in(line, key).value_or(0); };
  return {line.at("step"), number("loss"),         number("grad_norm"),
          number("lr"),    number("tokens_per_s"), number_in(line, "val_loss")};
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
  RunPlan plan;
};

const Trainer::State& Trainer::state() const {
  if (!state_) fail("this trainer has trained already; resume the run with a new one");
  return *state_;
}

Trainer::Trainer(const TrainSettings& settings)
    : state_(std::make_unique<State>(State{plan_run(all_settings(settings))})) {}
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

int64_t Trainer::steps() const { return state().plan.schedule.steps; }
std::string Trainer::overview() const { return overview_of(state().plan); }

TrainResult Trainer::train(const StepCallback& on_step) {
  const RunPlan& plan = state().plan;
  const std::unique_ptr<State> until_the_end = std::move(state_);
  std::exception_ptr thrown;
  const auto go_on = [&](const Json& line) {
    try {
      return !on_step || on_step(step_of(line));
    } catch (...) {
      thrown = std::current_exception();
      return false;
    }
  };
  const TrainingSummary summary = kiln::Trainer(plan).train({}, go_on);
  if (thrown) std::rethrow_exception(thrown);
  return result_of(summary);
}

}  // namespace kiln::lm
