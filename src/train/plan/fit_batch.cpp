#include "train/plan/fit_batch.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/check.h"
#include "core/format_bytes.h"
#include "system/log.h"

namespace kiln {
namespace {

/// Kernels number a micro-batch's tokens in 32 bits, and a step's all sit in pinned memory.
constexpr int64_t kMaxBatchTokens = int64_t{1} << 24;
constexpr int64_t kMaxStepTokens = int64_t{1} << 28;

/// What is to be cut into micro-batches.
struct Work {
  int64_t rows;  ///< A step's, or 0 for one micro-batch on each rank.
  int ranks;

  [[nodiscard]] StepSettings with_batch(StepSettings settings, int64_t batch) const {
    settings.batch = batch;
    settings.micro_batches = rows > 0 ? rows / batch : ranks;
    return settings;
  }

  /// The batches that give each rank work, and the same amount if any does. In rising order.
  [[nodiscard]] std::vector<int64_t> batches_up_to(int64_t limit) const {
    const int64_t divided = rows % ranks == 0 ? rows / ranks : rows;
    std::vector<int64_t> batches;
    for (int64_t batch = 1; batch <= limit; ++batch) {
      if (rows == 0 || (divided % batch == 0 && rows / batch >= ranks)) batches.push_back(batch);
    }
    return batches;
  }
};

std::optional<StepSettings> largest_that_fits(const StepSettings& settings, Work work,
                                              int64_t limit, const BytesFor& bytes_for,
                                              int64_t usable) {
  const std::vector<int64_t> batches = work.batches_up_to(limit);
  const auto fits = [&](int64_t batch) {
    return bytes_for(work.with_batch(settings, batch)) <= usable;
  };
  // Gallop before bisecting: each probe builds library plans, and absurd sizes may have none.
  auto low = batches.begin();
  auto high = batches.end();
  for (int64_t stride = 1; stride < high - low; stride *= 4) {
    if (!fits(low[stride - 1])) {
      high = low + stride - 1;
      break;
    }
    low += stride;
  }
  const auto end = std::partition_point(low, high, fits);
  if (end == batches.begin()) return std::nullopt;
  return work.with_batch(settings, *std::prev(end));
}

/// The same step, with the least recomputation and then the largest batch that fit.
std::optional<StepSettings> leaner_step(StepSettings settings, int ranks, const BytesFor& bytes_for,
                                        int64_t usable) {
  for (auto level = static_cast<int>(settings.recompute);
       level <= static_cast<int>(Recompute::kBlock); ++level) {
    settings.recompute = static_cast<Recompute>(level);
    if (auto found = largest_that_fits(settings, {settings.rows(), ranks}, settings.batch,
                                       bytes_for, usable)) {
      notice_once(fmt::format(
          "to fit in memory, the step runs with --batch {} --tokens-per-step {} --recompute {}",
          found->batch, found->tokens(), kRecomputeNames.at(level)));
      return found;
    }
  }
  return std::nullopt;
}

std::string what_would_fit(const StepSettings& asked, int ranks, const BytesFor& bytes_for,
                           int64_t usable) {
  std::vector<std::string> ways;
  const auto offer = [&](const StepSettings& s) {
    std::string flags;
    if (s.recompute != asked.recompute) {
      flags += fmt::format("--recompute {} ", kRecomputeNames.at(static_cast<int>(s.recompute)));
    }
    if (s.batch != asked.batch) {
      flags += fmt::format("--batch {} --tokens-per-step {} ", s.batch, s.tokens());
    }
    ways.push_back(fmt::format("{}({})", flags, format_bytes(bytes_for(s))));
  };
  const auto offer_smaller_batch = [&](const StepSettings& s) {
    if (const auto smaller = largest_that_fits(s, {s.rows(), ranks}, s.batch, bytes_for, usable)) {
      offer(*smaller);
    }
  };
  offer_smaller_batch(asked);
  StepSettings leaner = asked;
  while (leaner.recompute != Recompute::kBlock) {
    leaner.recompute = static_cast<Recompute>(static_cast<int>(leaner.recompute) + 1);
    if (bytes_for(leaner) <= usable) {
      offer(leaner);
      break;
    }
  }
  if (ways.empty()) offer_smaller_batch(leaner);
  if (ways.empty()) return "No --batch or --recompute fits: use a smaller model or --seq";
  return fmt::format("What would fit: {}", fmt::join(ways, ", or "));
}

}  // namespace

void check_step_size(int64_t batch, int64_t seq, int64_t tokens,
                     const std::array<std::string_view, 3>& flags) {
  if (batch > kMaxBatchTokens / seq) {
    reject("{} {} × {} {}: a micro-batch holds at most {} tokens", flags[0], batch, flags[1], seq,
           kMaxBatchTokens);
  }
  if (tokens > kMaxStepTokens)
    reject("{} {}: a step holds at most {} tokens", flags[2], tokens, kMaxStepTokens);
}

int64_t usable_by_rank(const Backend& backend, const distributed::ProcessGroup& group) {
  return usable_bytes(backend) / (backend.info().is_gpu ? 1 : group.local_ranks());
}

std::string describe_rank_shortfall(const Backend& backend, const distributed::ProcessGroup& group,
                                    int64_t needed) {
  if (backend.info().is_gpu || group.local_ranks() == 1) return describe_shortfall(backend, needed);
  return fmt::format("{}, for {} ranks", describe_shortfall(backend, needed * group.local_ranks()),
                     group.local_ranks());
}

void check_parameters_fit(const Compute& compute, const Config& config, const MemoryBudget& budget,
                          DType optimizer_state) {
  // At best, each rank has only its part of the weights, the gradients and the optimizer's state. A
  // frozen parameter takes at least half a byte.
  const int64_t trained = config.trainable_count();
  const bool is_wide = optimizer_state == DType::kF32;
  const int64_t needed =
      ((is_wide ? 16 : 8) * trained + (config.parameter_count() - trained) / 2) / compute.ranks();
  if (needed > budget.usable) {
    reject("for its weights and optimizer alone, this model {}; use a smaller one, {}or --lora",
           budget.shortfall(needed),
           is_wide && compute.dtype == DType::kBF16 ? "--optimizer-state bf16 " : "");
  }
}

StepSettings fit_batch(StepSettings settings, const BatchRequest& request,
                       const BytesFor& bytes_for, int64_t usable,
                       const std::function<std::string(int64_t)>& shortfall) {
  int64_t batch = request.batch.value_or(1);
  const int64_t tokens = request.tokens_per_step.value_or(batch * settings.seq * request.ranks);
  check_step_size(batch, settings.seq, tokens, {"--batch", "--seq", "--tokens-per-step"});
  if (tokens % (batch * settings.seq) != 0) {
    reject("--tokens-per-step {}: expected a multiple of --batch × --seq = {}", tokens,
           batch * settings.seq);
  }
  const Work work{request.tokens_per_step ? tokens / settings.seq : 0, request.ranks};
  if (tokens / settings.seq < work.ranks) {
    reject("--tokens-per-step {} has {} rows of --seq {}, too few for {} ranks", tokens, work.rows,
           settings.seq, work.ranks);
  }
  if (tokens / settings.seq / batch < work.ranks) {
    batch = work.batches_up_to(batch).back();
    notice_once(fmt::format("--batch is lowered to {}, so that each of {} ranks has a micro-batch",
                            batch, work.ranks));
  }
  settings = work.with_batch(settings, batch);
  if (const int64_t needed = bytes_for(settings); needed > usable) {
    if (auto leaner =
            request.adapts ? leaner_step(settings, work.ranks, bytes_for, usable) : std::nullopt)
      return *leaner;
    reject("this run {}. {}", shortfall(needed),
           what_would_fit(settings, work.ranks, bytes_for, usable));
  }
  if (request.batch) return settings;
  const int64_t most_tokens = std::min(kMaxBatchTokens, kMaxStepTokens / work.ranks);
  return largest_that_fits(settings, work, most_tokens / settings.seq, bytes_for, usable)
      .value_or(settings);
}

}  // namespace kiln
