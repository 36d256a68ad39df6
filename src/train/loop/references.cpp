#include "train/loop/references.h"
#include <algorithm>
#include <chrono>
#include "formats/reference_scores.h"
#include "system/log.h"

namespace kiln {

std::unique_ptr<Task> open_task_with_references(const RunPlan& plan, Engine& engine) {
  const Path& run = plan.directory.path();
  const bool is_resumed = plan.directory.resumed().has_value();
  const auto start = std::chrono::steady_clock::now();
  ReferenceScores scores;
  std::unique_ptr<Task> task =
      open_task(plan, engine, [&](const Examples& set, int64_t count, const auto& score) {
        if (scores.empty() && is_resumed) scores = read_reference_scores(run);
        if (scores.empty())
          log_line("scoring the answers with the model as it starts, which is the reference");
        std::vector<float>& own = scores[identity_of(set)];
        if (!is_resumed && count > 0) own = score();
        if (std::ssize(own) != count)
          reject(
              "cannot resume {}: the reference model scored other pairs, and is gone; give the "
              "run's own --val and --val-tokens",
              run.string());
        if (!std::ranges::all_of(own, [](float value) { return std::isfinite(value); }))
          fail("the model's log-probabilities are not finite");
        return own;
      });
  if (is_resumed || scores.empty()) return task;
  log_line(
      fmt::format("the reference's scores took {:.2f} s",
                  std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()));
  plan.group.all_or_throw([&] {
    if (plan.group.is_root()) write_reference_scores(scores, run);
  });
  return task;
}

}  // namespace kiln
