// How `kiln eval` reads chats and pairs.

#include <fmt/ranges.h>

#include "cli/eval.h"
#include "formats/run_files.h"
#include "system/log.h"

namespace kiln::cli {

ExampleOptions options_of_run(const EvalFlags& flags, const Path& folder,
                              const std::vector<Path>& files) {
  ExampleOptions options = flags.examples;
  StoredFlags stored = settings_of_run(folder).value_or(RunSettings()).flags;
  const SettingsTable table = table_of(options);
  std::vector<std::string> taken;
  const auto take = [&](const Setting& row) {
    row.set(stored[row.name]);
    for (const std::string& value : stored[row.name])
      taken.push_back(row.name + " " + excerpt(ParsedJson(repaired_utf8(value))));
  };
  const auto is_stored = [&](const Setting& row) {
    return !stored[row.name].empty() && !stored[row.name][0].empty();
  };
  // The run's columns and the user's could contradict each other, so the user's replace them all.
  const auto is_column = [](const std::string& flag) { return flag.ends_with("-field"); };
  const bool takes_columns =
      flags.text.reading.fields.empty() && std::ranges::none_of(flags.given, is_column);
  for (const Setting& row : table) {
    if (takes_columns && is_column(row.name) && is_stored(row) &&
        has_fields(files, flags.text.reading, stored[row.name]))
      take(row);
  }
  if (flags.rewards.empty() && !holds_examples(files, flags.text.reading, options))
    return flags.examples;
  for (const Setting& row : rows_named(table, {"--system", "--chat-template-kwargs"})) {
    if (is_stored(row) && !flags.given.contains(row.name)) take(row);
  }
  options.system_may_go_unused = !flags.given.contains("--system");
  if (!taken.empty()) notice_once(fmt::format("as in the run: {}", fmt::join(taken, " ")));
  return options;
}

Examples examples_in(const std::vector<Path>& files, const Tokenizer& tokenizer,
                     const ModelSource& model, const EvalFlags& flags,
                     const ExampleOptions& options) {
  check_mask_for_examples(flags.document_mask);
  const Config& config = model.config();
  const int64_t longest_row = resolve_seq(flags.seq, config, config.context);
  Examples examples =
      read_examples(files, tokenizer, flags.text.reading, options, flags.seq.value_or(INT64_MAX));
  require_within_context(examples, config.context, "--data");
  const ExampleCounts counts = examples.counts();
  if (examples.size() == 0)
    reject("--data has nothing to score:\n{}", describe(counts, longest_row));
  if (std::ranges::max(examples.ids) >= config.vocab)
    reject("{} lacks some tokens of these examples; it was not trained on chats", flags.model);
  if (!options.reads_problems()) log_line(describe(counts, longest_row));
  if (const int64_t left_out = counts.unanswered + counts.skipped;
      options.reads_problems() && left_out > 0)
    notice_once(fmt::format("{} record(s) are left out, as unwanted or bad", left_out));
  return examples;
}

}  // namespace kiln::cli
