#include "train/plan/preset_advice.h"

#include "system/log.h"
#include "train/plan/preset_defaults.h"

namespace kiln {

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

}  // namespace kiln
