#include "train/plan/overview.h"

#include <fmt/ranges.h>

#include <numeric>

#include "core/format_bytes.h"
#include "infer/rewards.h"
#include "train/plan/eval_work.h"
#include "train/plan/fit_batch.h"
#include "train/plan/placement.h"

namespace kiln {
namespace {

/// With --weights, a small source may be repeated far more often than the user expects.
std::string epochs_by_source(const RunPlan& plan) {
  const std::vector<double>& weights = plan.settings.weights;
  const double tokens_per_weight = static_cast<double>(plan.schedule.steps) *
                                   static_cast<double>(plan.step.tokens()) /
                                   std::accumulate(weights.begin(), weights.end(), 0.0);
  std::string line = "Epochs by source";
  auto stream = plan.data.mixture.begin();
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] == 0) continue;
    line += fmt::format(
        " | {} {:.3g}", plan.settings.data[i],
        weights[i] * tokens_per_weight / static_cast<double>((stream++)->tokens.size()));
  }
  return line;
}

std::string describe_validation(const ExampleSets& examples) {
  const int64_t count = examples.validation.size();
  if (count == 0) return "there is no validation";
  if (examples.validates_on_train) {
    return fmt::format(
        "all examples train, so validation scores {} of those; --val 0.1 would hold some out",
        count);
  }
  std::string text = fmt::format("validation has {} examples", count);
  if (!examples.held_out.empty()) {
    text += fmt::format(", from {} records that are not trained on and that {} lists",
                        examples.held_out.size(), kRunName);
  }
  if (examples.copies > 0)
    text += fmt::format("; {} more are left out, as copies of training examples", examples.copies);
  return text;
}

std::vector<std::string> trained_tokens(const RunPlan& plan) {
  std::vector<std::string> names;
  for (const int32_t& id : plan.model.config().lora.token_rows.ids())
    names.push_back(plan.data.tokenizer.decode({&id, 1}));
  return names;
}

std::string_view objective_name(const RunPlan& plan) {
  return kObjectiveNames.at(
      static_cast<std::size_t>(std::max(plan.settings.objective, ObjectiveChoice::kSft)));
}

/// A reward that fails the data's own answers is usually the wrong one.
std::optional<double> reward_of_own_answers(const std::string& spec, const RunPlan& plan,
                                            const Examples& set) {
  constexpr std::size_t kMostTried = 200;
  const Reward reward(spec, plan.settings.grpo.max_tokens, plan.settings.grpo.functions.get());
  std::vector<Attempt> attempts;
  for (const Problem& problem :
       std::span(set.problems).first(std::min(set.problems.size(), kMostTried))) {
    if (problem.answer) attempts.push_back({problem, *problem.answer, *problem.answer});
  }
  double sum = 0;
  double count = 0;
  for (const std::optional<double>& score : reward.of(attempts)) {
    sum += score.value_or(0);
    count += score ? 1 : 0;
  }
  return count > 0 && reward.kind() != "length" ? std::optional(sum / count) : std::nullopt;
}

std::string describe_rollouts(const RunPlan& plan, const ExampleSets& examples) {
  const GrpoSettings& grpo = plan.settings.grpo;
  const ExampleCounts counts = examples.train.counts();
  std::string text = fmt::format(
      "{} on {} problems: {} steps of {} prompts × {} answers of up to {} tokens, at a rate of "
      "{:.3g}\n{}",
      plan.teacher ? "Distillation" : "GRPO", counts.examples, plan.schedule.steps, grpo.prompts,
      grpo.group, grpo.max_tokens, plan.schedule.peak, describe_validation(examples));
  if (const int64_t left_out = counts.dropped + counts.unanswered + counts.skipped; left_out > 0)
    text +=
        fmt::format("\n{} records are left out, as too long for --seq, unwanted or bad", left_out);
  if (!counts.fields.unused.empty())
    text += fmt::format("\nthe model does not see the fields {}",
                        fmt::join(counts.fields.unused, ", "));
  for (const std::string& spec : grpo.rewards) {
    if (const auto own = plan.settings.dry_run ? reward_of_own_answers(spec, plan, examples.train)
                                               : std::nullopt)
      text += fmt::format("\n--reward {} gives the data's own answers {:.3g}", spec, *own);
  }
  return text;
}

/// The sizes that tell models apart. run.json has the whole shape.
std::string shape_for_people(const RunPlan& plan) {
  const Config& config = plan.model.config();
  return fmt::format("{}, {} layers of {} channels, {} tokens in the vocabulary",
                     config.family->name, config.layers, config.channels, config.vocab);
}

/// As in a model's name: 134.5M or 32.76B.
std::string parameters(int64_t count) {
  const double millions = static_cast<double>(count) / 1e6;
  return millions < 1000 ? fmt::format("{:.4g}M parameters", millions)
                         : fmt::format("{:.4g}B parameters", millions / 1000);
}

std::string describe_objective(const RunPlan& plan) {
  const std::string learns = fmt::format("--objective {} with β {} learns from",
                                         objective_name(plan), plan.settings.beta.value_or(0));
  if (plan.teacher)
    return fmt::format("{} a teacher of {}\n", learns,
                       parameters(plan.teacher->config().parameter_count()));
  if (!plan.data.examples) return "";
  const Examples& set = plan.data.examples->train;
  if (set.are_preferences)
    return fmt::format("{} {} pairs, each a chosen and a rejected example\n", learns,
                       set.size() / 2);
  if (set.is_desirable.empty()) return "";
  const int64_t desirable = std::ranges::count(set.is_desirable, 1);
  return fmt::format("{} {} desirable answers and {} undesirable ones\n", learns, desirable,
                     set.size() - desirable);
}

}  // namespace

std::string overview_of(const RunPlan& plan) {
  const Config& config = plan.model.config();
  const std::optional<ExampleSets>& examples = plan.data.examples;
  std::string text =
      fmt::format("{} ({}) on {}, using {}\n", parameters(config.without_lora().parameter_count()),
                  shape_for_people(plan), plan.stored.facts.at("device"),
                  format_bytes(device_bytes(plan, plan.step)));
  if (!plan.step.offload.names().empty())
    text += fmt::format("Offloading takes {} of the host's memory\n",
                        format_bytes(host_bytes(plan.compute, config, plan.step)));
  if (config.lora) {
    text += fmt::format("LoRA of rank {} with alpha {} trains {}\n", config.lora.rank,
                        config.lora.alpha, parameters(config.trainable_count()));
  }
  if (config.lora.token_rows) {
    text += fmt::format("The model has yet to learn {}, so their rows train too\n",
                        fmt::join(trained_tokens(plan), " "));
  }
  if (plan.starts_preset) {
    text += fmt::format("The preset {} trains with {} at a rate of {:.3g}\n", plan.settings.model,
                        plan.step.muon ? "Muon" : "AdamW", plan.schedule.peak);
  }
  text += describe_objective(plan);
  if (examples && plan.settings.examples.reads_problems())
    return text + describe_rollouts(plan, *examples);
  if (examples) text += describe(examples->train.counts(), plan.step.seq) + "\n";
  text += fmt::format("{} steps of {} × {} × {} tokens, ", plan.schedule.steps,
                      plan.step.micro_batches, plan.step.batch, plan.step.seq);
  text += examples
              ? fmt::format(
                    "for {:.3g} epochs of {} rows that are {:.1f}% full, at a rate of {:.3g}\n{}",
                    static_cast<double>(plan.schedule.steps) /
                        static_cast<double>(plan.steps_per_epoch),
                    examples->rows, 100 * examples->fullness, plan.schedule.peak,
                    describe_validation(*examples))
              : fmt::format("over {} tokens of data", plan.data.train.size());
  if (!examples && plan.data.validates_on_train)
    text += "\n--val names the files of --data, so validation scores text that is trained on";
  if (!plan.settings.weights.empty()) text += fmt::format("\n{}", epochs_by_source(plan));
  if (const auto& resumed = plan.directory.resumed())
    text += fmt::format("\nResuming from {}", resumed->folder.string());
  return text;
}

Json overview_json(const RunPlan& plan) {
  const Config& config = plan.model.config();
  Json json{{"model", plan.settings.model},
            {"objective", objective_name(plan)},
            {"parameters", config.without_lora().parameter_count()},
            {"trainable", config.trainable_count()},
            {"trained_tokens", trained_tokens(plan)},
            {"steps", plan.schedule.steps},
            {"steps_per_epoch", plan.steps_per_epoch},
            {"micro_batches", plan.step.micro_batches},
            {"batch", plan.step.batch},
            {"seq", plan.step.seq},
            {"recompute", kRecomputeNames.at(static_cast<std::size_t>(plan.step.recompute))},
            {"shard", plan.step.is_sharded()},
            {"offload", plan.step.offload.names()},
            {"lr", plan.schedule.peak},
            {"warmup", plan.schedule.warmup},
            {"memory_bytes", device_bytes(plan, plan.step)},
            {"host_bytes", host_bytes(plan.compute, config, plan.step)},
            {"val_is_trained_on", plan.data.validates_on_train},
            {"tokens", plan.data.train.size()}};
  if (!plan.data.examples) return json;
  const ExampleSets& examples = *plan.data.examples;
  const ExampleCounts counts = examples.train.counts();
  json.update(Json{{"tokens", counts.tokens},
                   {"examples", counts.examples},
                   {"val_examples", examples.validation.size()},
                   {"val_copies", examples.copies},
                   {"held_out", held_out_json(examples)},
                   {"scored", counts.scored},
                   {"with_stop", counts.with_stop},
                   {"cut", counts.cut},
                   {"dropped", counts.dropped},
                   {"unused_fields", counts.fields.unused},
                   {"rows", examples.rows},
                   {"fullness", examples.fullness}});
  for (const std::string& spec : plan.settings.grpo.rewards) {
    const std::optional<double> own = reward_of_own_answers(spec, plan, examples.train);
    json["rewards_of_own_answers"][spec] = own ? Json(*own) : Json();
  }
  return json;
}

}  // namespace kiln
