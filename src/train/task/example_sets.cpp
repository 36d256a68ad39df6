#include "train/task/example_sets.h"

#include <cmath>

#include "core/check.h"
#include "data/packing.h"
#include "infer/judge.h"
#include "system/log.h"
#include "train/plan/step_settings.h"

namespace kiln {
namespace {

constexpr int64_t kUsualRow = 2048;

/// Rows of 2048 positions, or longer ones if the `longest` example needs them. They are shorter if
/// the examples are few and short, so that an epoch still has a fair number of steps.
int64_t seq_for(const ExampleCounts& counts, int64_t unit, int64_t longest, int64_t context) {
  constexpr int64_t kAttentionTile = 128;
  constexpr int64_t kShortest = 256;
  constexpr int64_t kEnoughRows = 64;
  // Rows that hold fewer than four examples are hard to fill.
  const int64_t shortest =
      std::max({kShortest, longest, 4 * unit * counts.tokens / counts.examples});
  int64_t seq = std::min(std::max(kUsualRow, round_up(longest, kAttentionTile)), context);
  while (seq / 2 >= shortest && counts.tokens < kEnoughRows * seq) seq /= 2;
  return seq;
}

/// By default 5% of the records are held out, up to 1000. A small set cannot spare any, and the few
/// that it would give would measure little.
int64_t records_to_hold_out(int64_t records, std::optional<double> fraction, DataRules rules) {
  constexpr int64_t kMostHeldOut = 1000;
  if (!fraction) {
    const int64_t fewest_to_split = rules.holds_out_no_copies ? 1000 : 20;
    return records < fewest_to_split ? 0 : std::min(records / 20, kMostHeldOut);
  }
  const int64_t count =
      std::max<int64_t>(std::llround(*fraction * static_cast<double>(records)), 1);
  if (count >= records)
    reject("--val {} would leave none of the {} record(s) to train on", *fraction, records);
  return count;
}

void hold_out(ExampleSets& run, std::optional<double> fraction, DataRules rules) {
  constexpr int64_t kSampledRecords = 20;
  const int64_t count = records_to_hold_out(run.train.records(), fraction, rules);
  ExampleSplit split =
      rules.holds_out_no_copies ? run.train.split_without_copies(count) : run.train.split(count);
  run.train = std::move(split.train);
  run.validation = std::move(split.held_out);
  for (int64_t i = 0; i < run.validation.size(); ++i) {
    if (run.validation.ends_record(i)) run.held_out.push_back(run.validation.origins[i]);
  }
  if (!run.held_out.empty()) return;
  if (fraction) {
    reject(
        "--val {}: each record that it drew has a copy among the others, so none can measure what "
        "the model has not seen; remove the copies, or give --val none",
        *fraction);
  }
  run.validates_on_train = true;
  run.validation = run.train.split(kSampledRecords).held_out;
}

void leave_out_copies(ExampleSets& run) {
  const int64_t before = run.validation.size();
  run.validation = run.validation.without(run.train);
  run.copies = before - run.validation.size();
  if (run.validation.size() > 0) return;
  reject(
      "all {} example(s) of --val are in --data too, so they cannot validate; give --val other "
      "examples, a fraction of --data such as 0.1, or none",
      before);
}

}  // namespace

ExampleSets open_example_sets(const TrainSettings& settings, const SourceFiles& sources,
                              const Tokenizer& tokenizer, const Config& config,
                              const TextOptions& reading) {
  if (!settings.weights.empty())
    reject("--weights applies to text, and the data is chats or pairs");
  const int64_t longest_row = resolve_seq(settings.seq, config, config.context);
  const auto read = [&](const std::vector<DataSource>& some, const Tokenizer& by,
                        std::string_view flag) {
    Examples examples = read_examples(files_of(some), by, reading, settings.examples,
                                      settings.seq.value_or(INT64_MAX));
    if (examples.size() == 0)
      reject("{} has nothing to score:\n{}", flag, describe(examples.counts(), longest_row));
    require_within_context(examples, config.context, flag);
    return examples;
  };
  ExampleSets run{read(sources.data, tokenizer, "--data")};
  if (!sources.val.empty()) {
    run.validation = read(sources.val, run.train.tokenizer, "--val");
    if (run.validation.tokenizer.vocab() != run.train.tokenizer.vocab())
      reject("--val holds chats, and --data only plain pairs");
  }
  const ExampleCounts counts = run.train.counts();
  const ExampleCounts of_val = run.validation.counts();
  run.seq = settings.seq.value_or(
      seq_for(counts, run.train.unit(), std::max(counts.longest, of_val.longest), config.context));
  if (settings.examples.reads_problems()) {
    // A row has room for an answer to the longest prompt, and mostly for several, so that it
    // ends with little padding.
    const int64_t needed = std::max(counts.longest, of_val.longest) + settings.grpo.max_tokens;
    run.seq =
        settings.seq.value_or(std::min(std::max(round_up(needed, 128), kUsualRow), config.context));
    const Judge judge(settings.grpo, run.train.tokenizer);
    judge.check(run.train);
    judge.check(run.validation);
  }
  if (of_val.cut + of_val.dropped + of_val.unanswered + of_val.skipped > 0)
    notice_once("--val: " + describe(of_val, run.seq));

  const std::optional<double> fraction = held_out_fraction(settings);
  if (sources.val.empty() && fraction != 0.0) hold_out(run, fraction, reading.rules);
  if (run.validation.size() > 0 && !run.validates_on_train && reading.rules.holds_out_no_copies)
    leave_out_copies(run);
  const Packing packing(run.train, run.seq, 0, 0);
  run.rows = packing.rows();
  run.fullness = packing.fullness();
  return run;
}

void limit_validation(ExampleSets& examples, int64_t tokens) {
  const Examples& all = examples.validation;
  if (std::ssize(all.ids) > tokens)
    examples.validation =
        all.split(std::max<int64_t>(all.records() * tokens / std::ssize(all.ids), 1)).held_out;
}

ScoredValidation scored_validation(const ExampleSets& examples,
                                   const std::vector<std::string>& rewards) {
  constexpr int64_t kAnswersAtOnce = 16;
  ScoredValidation scored{
      .sets = {.train = {examples.train.tokenizer},
               .validation = last_turns_as_problems(examples.validation),
               .seq = examples.seq},
      .settings = {.rewards = rewards, .group = 1, .prompts = kAnswersAtOnce, .max_tokens = 0}};
  const Examples& problems = scored.sets.validation;
  if (problems.size() == 0)
    reject("--val-reward needs validation examples that --seq does not cut");
  // The same text may be spelled with more tokens.
  for (int64_t i = 0; i < problems.size(); ++i)
    scored.settings.max_tokens =
        std::max(scored.settings.max_tokens, 2 * problems.last_answer(i).count + 8);
  Judge(scored.settings, problems.tokenizer).check(problems);
  return scored;
}

Json held_out_json(const ExampleSets& examples) {
  Json files = Json::array();
  for (const ExampleOrigin& origin : examples.held_out) {
    if (files.empty() || files.back()["file"] != origin.file)
      files.push_back({{"file", origin.file}});
    const bool has_rows = origin.row > 0;
    files.back()[has_rows ? "rows" : "lines"].push_back(has_rows ? origin.row : origin.line);
  }
  return files;
}

std::string identity_of(const Examples& examples) {
  return fmt::format("{} examples with the checksum {:08x}", examples.size(),
                     examples.fingerprint());
}

}  // namespace kiln
