#include <cmath>

#include "api/access.h"
#include "core/check.h"
#include "train/overview.h"

namespace kiln::lm {
namespace {

/// The flags that the typed members stand for.
StoredFlags flags_of_members(const TrainSettings& given) {
  StoredFlags flags;
  const auto texts = [&](const char* name, const std::vector<std::string>& values) {
    if (!values.empty()) flags[name] = values;
  };
  const auto text = [&](const char* name, const std::string& value) {
    if (!value.empty()) flags[name] = {value};
  };
  const auto number = [&](const char* name, const auto& value) {
    if (value) flags[name] = {fmt::format("{}", *value)};
  };
  text("--model", given.model);
  text("--tokenizer", given.tokenizer);
  texts("--data", given.data);
  texts("--val", given.val);
  text("--out", given.out);
  if (given.resume) text("--resume", "true");
  number("--lora", given.lora);
  number("--steps", given.steps);
  number("--epochs", given.epochs);
  number("--batch", given.batch);
  number("--seq", given.seq);
  number("--tokens-per-step", given.tokens_per_step);
  number("--lr", given.lr);
  number("--warmup", given.warmup);
  number("--weight-decay", given.weight_decay);
  number("--val-every", given.val_every);
  number("--save-every", given.save_every);
  number("--seed", given.seed);
  ComputeSettings compute{given.device.value_or(DeviceChoice::kAuto),
                          given.precision.value_or(PrecisionChoice::kAuto)};
  const SettingsTable table = table_of(compute);
  if (given.device) texts("--device", find_setting(table, "--device")->get());
  if (given.precision) texts("--precision", find_setting(table, "--precision")->get());
  return flags;
}

/// Rejects a flag that is unknown or has the wrong number of values.
Setting::Values values_for(const std::string& name, const Setting::Values& values) {
  kiln::TrainSettings scratch;
  const SettingsTable table = table_of(scratch);
  const Setting* setting = find_setting(table, name);
  if (setting == nullptr || name == "--gpus" || name == "--dry-run")
    reject("the library's trainer has no flag {}", name);
  if (setting->type == Setting::Type::kToggle) {
    if (!values.empty()) reject("{} takes no value", name);
    return {"true"};
  }
  if (values.empty() || (values.size() > 1 && !setting->takes_list()))
    reject("{} has {} values", name, values.size());
  return values;
}

kiln::TrainSettings all_settings(const TrainSettings& given) {
  StoredFlags flags = flags_of_members(given);
  for (const auto& [name, values] : given.flags) {
    if (!flags.emplace(name, values_for(name, values)).second) reject("{} is set twice", name);
  }
  return merged_with({}, flags);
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

Trainer Access::trainer(const kiln::TrainSettings& settings,
                        const distributed::ProcessGroup& group) {
  return Trainer(std::make_unique<Trainer::State>(settings, group));
}

Trainer::State& Access::state(const Trainer& trainer) {
  if (!trainer.state_) fail("this trainer has trained already; resume the run with a new one");
  return *trainer.state_;
}

Trainer::Trainer(std::unique_ptr<State> state) : state_(std::move(state)) {}
Trainer::Trainer(const TrainSettings& settings)
    : Trainer(Access::trainer(all_settings(settings), {})) {}
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

int64_t Trainer::steps() const { return Access::state(*this).plan.schedule.steps; }
std::string Trainer::overview() const { return overview_of(Access::state(*this).plan); }

TrainResult Trainer::train(const StepCallback& on_step) {
  State& state = Access::state(*this);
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
  const TrainingSummary summary = state.load().train(state.signal, go_on);
  if (thrown) std::rethrow_exception(thrown);
  return result_of(summary);
}

}  // namespace kiln::lm
