// `kiln eval --reward`.

#include "cli/eval.h"
#include "data/input.h"
#include "data/paths.h"
#include "formats/run_files.h"
#include "report/answers.h"
#include "report/document.h"

namespace kiln::cli {
namespace {

/// A model with the problems in its own tokens.
struct Contestant {
  std::string name;
  ModelSource model;
  Examples problems{};
};

std::vector<Contestant> open_contestants(const EvalFlags& flags, const GrpoSettings& settings) {
  const std::vector<Path> files = expand_paths(flags.data, "--data");
  std::vector<Contestant> all{{flags.model, flags.open()}};
  if (!flags.against.empty()) {
    if (std::ranges::any_of(files, [](const Path& file) {
          return !status_of(file).value_or(FileStatus()).is_regular;
        }))
      reject("--against reads --data twice, so it needs files");
    all.push_back(
        {flags.against,
         RunModelFlags{.model = flags.against, .base = "", .quantize = flags.quantize}.open()});
  }
  // Both models get the same prompts, which are those of the first that a run has made.
  const Path& own = all.front().model.own_folder();
  ExampleOptions options =
      options_of_run(flags, settings_of_run(own) ? own : all.back().model.own_folder(), files);
  options.kind = RecordKind::kProblems;
  for (auto& [name, model, problems] : all) {
    EvalFlags named = flags;
    named.model = name;
    problems = examples_in(files, flags.text.tokenizer_for(model, TokenizerUse::kEncoding), model,
                           named, options);
    Judge(settings, problems.tokenizer).check(problems);
  }
  if (all.front().problems.origins != all.back().problems.origins)
    reject(
        "the two models' templates leave out different records of --data, so they cannot be "
        "compared");
  return all;
}

}  // namespace

void evaluate_by_rewards(const EvalFlags& flags) {
  if (flags.seq)
    reject(
        "--seq would cut the prompts, so it does not go with --reward; --max-tokens limits the "
        "answers");
  if (!flags.out.empty() &&
      Path(flags.out).lexically_normal() == Path(flags.page).lexically_normal())
    reject("--out and --page name the same file");
  GrpoSettings settings{.rewards = flags.rewards};
  settings.max_tokens = flags.max_tokens.value_or(settings.max_tokens);
  std::ignore =
      Judge(settings, Tokenizer());  // A bad spec is rejected before anything is downloaded.
  std::optional<FileWriter> out;
  std::optional<FileWriter> page;
  if (!flags.out.empty()) out.emplace(flags.out);
  if (!flags.page.empty())
    page.emplace(flags.page, report::is_page(flags.page) ? IfTaken::kReplace : IfTaken::kRefuse);

  const std::vector<Contestant> contestants = open_contestants(flags, settings);
  const Compute compute = flags.compute.open_for_generation();
  BatchLimits limits;
  limits.sequences = flags.batch.value_or(limits.sequences);
  std::vector<Scorecard> cards;
  cards.reserve(contestants.size());
  for (const auto& [name, model, problems] : contestants)
    cards.push_back({name, answer_and_score(compute, model, problems, settings, limits)});

  const Examples& problems = contestants[0].problems;
  if (out) {
    for (int64_t i = 0; i < problems.size(); ++i)
      out->write(report::answer_line(problems, cards, i) + "\n");
    out->commit();
  }
  if (page) {
    page->write(report::answers_page(problems, cards));
    page->commit();
  }
  fmt::print("{}", flags.compute.json ? to_line(report::scores_json(cards)) + "\n"
                                      : report::scores_text(problems, cards));
}

}  // namespace kiln::cli
