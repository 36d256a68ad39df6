#include "train/loop/best_keeper.h"

#include "system/log.h"

namespace kiln {

void BestKeeper::add(Engine& engine, double val_loss) {
  if (best_ && val_loss >= best_->val_loss) return;
  const Path& run = plan_.directory.path();
  const int64_t step = engine.steps_done();
  const BestModel best{best_model_path(run, step), step, val_loss, validation_identity(plan_.data)};
  best_ = best;
  finish();
  failure_.clear();
  if (step >= plan_.schedule.steps || plan_.settings.no_keep_best) {
    // The last step has its checkpoint. In either case, an older copy is no longer the best.
    if (plan_.group.is_root()) remove_best_models(run);
    return;
  }
  const SnapshotWriter write = [this, best](const Snapshot& snapshot) {
    try {
      write_best_model(best, snapshot.weights(), plan_.adapter_base(), plan_.saved_tokenizer());
    } catch (const std::exception& error) {
      failure_ =
          fmt::format("the best model, of step {}, was not saved: {}", best.step, error.what());
      log_line(fmt::format("kiln: {}; the run goes on, and fails unless it finds a better one",
                           failure_));
    }
  };
  Snapshot weights = engine.snapshot();
  weights.weights_only = true;
  // The step that a run goes on from has just lost its line in the log, so its copy must not wait.
  const auto& resumed = plan_.directory.resumed();
  const bool in_background = !resumed || step > resumed->snapshot.steps;
  use_on_root(weights, plan_.group,
              [&](const Snapshot& all) { saver_.save(all, write, in_background); });
}

void BestKeeper::require_saved() {
  finish();
  plan_.group.all_or_throw([this] {
    if (!failure_.empty()) fail("{}", failure_);
  });
}

}  // namespace kiln
