#include "train/loop/preference_run.h"
#include <algorithm>
#include "formats/reference_scores.h"
#include "system/log.h"

namespace kiln {

PreferenceRun::PreferenceRun(const RunPlan& plan, const ExampleSets& examples,
                             const PreferenceLoss& loss, Engine& engine)
    : examples_(examples),
      loss_(loss),
      scorer_{engine.executor(), engine.state().weights, plan.step.batch, plan.step.seq,
              plan.group} {
  if (!loss.has_reference()) return;
  const Path& run = plan.directory.path();
  const bool is_resumed = plan.directory.resumed().has_value();
  ReferenceScores scores = is_resumed ? read_reference_scores(run) : ReferenceScores();
  if (!is_resumed)
    log_line("scoring the pairs with the model as it starts, which is the reference");
  const auto references_of = [&](const Examples& set) {
    std::vector<float>& own = scores[identity_of(set)];
    if (!is_resumed && set.size() > 0) own = scorer_.differences({set, loss});
    if (std::ssize(own) != set.size() / 2)
      reject(
          "cannot resume {}: the reference model scored other pairs, and is gone; give the run's "
          "own --val and --val-tokens",
          run.string());
    if (!std::ranges::all_of(own, [](float value) { return std::isfinite(value); }))
      fail("the model's log-probabilities are not finite");
    return own;
  };
  of_train_ = references_of(examples.train);
  of_validation_ = references_of(examples.validation);
  if (is_resumed) return;
  plan.group.all_or_throw([&] {
    if (plan.group.is_root()) write_reference_scores(scores, run);
  });
}

}  // namespace kiln
