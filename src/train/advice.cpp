#include "train/advice.h"

#include "system/log.h"
#include "train/preset_defaults.h"

namespace kiln {
namespace {

/// Early on, AdamW's estimate of each gradient's size is poor for some hundreds of steps, however
/// long the run is. A run of under 100 steps is taken for a trial.
void advise_on_warmup(const Schedule& schedule) {
  const int64_t enough = std::min<int64_t>(250, 2 * schedule.steps / 5);
  if (schedule.steps < 100 || schedule.warmup >= enough) return;
  notice_once(fmt::format(
      "the default warm-up of {} steps is short for AdamW from scratch; --warmup {} often ends at "
      "a lower loss",
      schedule.warmup, enough));
}

void advise_on_preset(const RunPlan& plan) {
  const Config& config = plan.model.config();
  const double head_share = 6 * static_cast<double>(config.vocab * config.channels) /
                            config.training_flops_per_token(plan.step.seq);
  if (head_share > 0.75) {
    notice_once(fmt::format(
        "with {} tokens, the head is {:.0f}% of {}'s arithmetic; a smaller vocabulary from kiln "
        "train-tokenizer would train it sooner",
        config.vocab, 100 * head_share, plan.settings.model));
  }
  if (plan.schedule.steps > kMostUsefulEpochs * plan.steps_per_epoch) {
    notice_once(fmt::format(
        "this run makes {:.1f} passes over the data; after about {}, a model learns its text by "
        "heart, so more data would help more",
        static_cast<double>(plan.schedule.steps) / static_cast<double>(plan.steps_per_epoch),
        kMostUsefulEpochs));
  }
}

}  // namespace

void advise_on(const RunPlan& plan, bool chose_warmup) {
  if (!plan.model.is_fresh() || plan.model.config().lora || plan.directory.resumed()) return;
  if (plan.starts_preset) advise_on_preset(plan);
  if (!chose_warmup && !plan.step.muon) advise_on_warmup(plan.schedule);
}

}  // namespace kiln
