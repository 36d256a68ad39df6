#include "train/loop/progress.h"

#include <fmt/core.h>

namespace kiln {
namespace {

std::string format_duration(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  if (whole >= 3600) return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
  if (whole >= 60) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}s", whole);
}

}  // namespace

Throughput::Throughput(const Compute& compute, const Config& config, const StepSettings& settings)
    : tokens(static_cast<double>(settings.tokens())),
      flops_per_token(config.training_flops_per_token(settings.seq)),
      peak_flops(compute.dtype == DType::kF32 ? compute.backend->info().peak_fp32_flops
                                              : compute.backend->info().peak_bf16_flops) {
  if (peak_flops) *peak_flops *= compute.ranks();
}

std::optional<double> Throughput::mfu(double milliseconds) const {
  if (!peak_flops) return std::nullopt;
  return tokens_per_second(milliseconds) * flops_per_token / *peak_flops;
}

std::string ranks_of(const Compute& compute) {
  return compute.ranks() == 1 ? "" : fmt::format("{} × ", compute.ranks());
}

Progress::Progress(Throughput throughput, int64_t steps, std::string_view val_name)
    : throughput_(throughput), steps_(steps), val_name_(val_name) {}

void Progress::show(const StepResult& result, const Json& line) {
  // The first step pays for cold caches, so the average starts with the second.
  milliseconds_ =
      ++timed_ <= 2 ? result.milliseconds : 0.9 * milliseconds_ + 0.1 * result.milliseconds;
  const std::optional<double> mfu = throughput_.mfu(milliseconds_);
  const bool has_val = line.contains("val_loss");
  std::string text = fmt::format("step {}/{} | ", result.step, steps_);
  // Advantages add up to 0, so GRPO's loss stays near 0 however well the model learns.
  const std::string measure = line.contains("reward") ? "reward" : "loss";
  text += fmt::format("{} {:.4f}", measure,
                      line.contains("reward") ? line.value("reward", 0.0) : result.loss);
  if (has_val) text += fmt::format(" | {} {:.4f}", val_name_, line.value("val_" + measure, 0.0));
  if (line.contains("val_reward") && !line.contains("reward"))
    text += fmt::format(" | reward {:.4f}", line.value("val_reward", 0.0));
  if (line.contains("no_signal"))
    text += fmt::format(" | no signal {:.0f}%", 100 * line.value("no_signal", 0.0));
  if (line.contains("answer_tokens")) {
    text += fmt::format(" | {:.0f} tokens an answer, {:.0f}% cut off",
                        line.value("answer_tokens", 0.0), 100 * line.value("truncated", 0.0));
  } else {
    text += fmt::format(" | {:.0f} tokens/s", throughput_.tokens_per_second(milliseconds_));
    if (mfu) text += fmt::format(" | MFU {:.1f}%", 100 * *mfu);
  }
  text += fmt::format(" | {} left", format_duration(static_cast<double>(steps_ - result.step) *
                                                    milliseconds_ / 1000));
  if (has_val || timed_ == 1 || result.step == steps_) {
    status_.keep(text);
  } else {
    status_.update(text);
  }
}

}  // namespace kiln
