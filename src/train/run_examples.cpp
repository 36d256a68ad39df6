#include "train/run_examples.h"

#include "core/check.h"
#include "data/packing.h"
#include "system/log.h"
#include "train/step_size.h"

namespace kiln {
namespace {

/// Rows of 2048 positions, or shorter ones if the examples are few and short, so that an epoch
/// still has a fair number of steps.
int64_t seq_for(const ExampleCounts& counts, int64_t longest_row) {
  constexpr int64_t kShortest = 256;
  constexpr int64_t kEnoughRows = 64;
  // Rows that hold fewer than four examples are hard to fill.
  const int64_t shortest =
      std::max({kShortest, counts.longest, 4 * counts.tokens / counts.examples});
  int64_t seq = longest_row;
  while (seq / 2 >= shortest && counts.tokens < kEnoughRows * seq) seq /= 2;
  return seq;
}

void require_some(const Examples& examples, std::string_view flag, int64_t seq) {
  if (examples.size() == 0)
    reject("{} has nothing to score:\n{}", flag, describe(examples.counts(), seq));
}

}  // namespace

RunExamples open_run_examples(const TrainSettings& settings, const RunSources& sources,
                              const Tokenizer& tokenizer, const Config& config) {
  constexpr int64_t kUsualRow = 2048;
  constexpr int64_t kFewestToSplit = 20;
  constexpr int64_t kMostHeldOut = 1000;
  if (!settings.weights.empty())
    reject("--weights applies to text, and the data is chats or pairs");
  const TextOptions& reading = settings.text.reading;
  RunExamples run{
      .train = {}, .validation = {}, .seq = resolve_seq(settings.seq, config, kUsualRow)};
  run.train = read_examples(files_of(sources.data), tokenizer, reading, settings.examples, run.seq);
  require_some(run.train, "--data", run.seq);
  if (!settings.seq) run.seq = seq_for(run.train.counts(), run.seq);

  if (!sources.val.empty()) {
    run.validation = read_examples(files_of(sources.val), run.train.tokenizer, reading,
                                   settings.examples, run.seq);
    require_some(run.validation, "--val", run.seq);
    if (run.validation.tokenizer.vocab() != run.train.tokenizer.vocab())
      reject("--val holds chats, and --data only plain pairs");
    if (const ExampleCounts counts = run.validation.counts();
        counts.cut + counts.dropped + counts.unanswered + counts.skipped > 0)
      notice_once("--val: " + describe(counts, run.seq));
  } else if (run.train.size() < kFewestToSplit) {
    notice_once(
        "there are too few examples to hold any out, so validation scores those that are trained "
        "on");
    run.validation = run.train;
  } else {
    ExampleSplit split = run.train.split(std::min(run.train.size() / kFewestToSplit, kMostHeldOut));
    run.train = std::move(split.train);
    run.validation = std::move(split.held_out);
  }
  const Packing packing(run.train, run.seq, 0, 0);
  run.rows = packing.rows();
  run.fullness = packing.fullness();
  return run;
}

void limit_validation(RunExamples& examples, int64_t tokens) {
  const Examples& all = examples.validation;
  if (std::ssize(all.ids) > tokens)
    examples.validation =
        all.split(std::max<int64_t>(all.size() * tokens / std::ssize(all.ids), 1)).held_out;
}

std::string identity_of(const Examples& examples) {
  return fmt::format("{} examples with the checksum {:08x}", examples.size(),
                     examples.fingerprint());
}

}  // namespace kiln
