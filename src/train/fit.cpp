#include "train/fit.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/check.h"
#include "core/log.h"

namespace kiln {
namespace {

/// `rows` is a step's, or 0 for one micro-batch.
StepSettings with_batch(StepSettings settings, int64_t batch, int64_t rows) {
  settings.batch = batch;
  settings.micro_batches = rows > 0 ? rows / batch : 1;
  return settings;
}

std::optional<StepSettings> largest_that_fits(const StepSettings& settings, int64_t rows,
                                              int64_t limit, const BytesFor& bytes_for,
                                              int64_t usable) {
  std::vector<int64_t> batches;
  for (int64_t batch = 1; batch <= limit; ++batch) {
    if (rows == 0 || rows % batch == 0) batches.push_back(batch);
  }
  const auto fits = [&](int64_t batch) {
    return bytes_for(with_batch(settings, batch, rows)) <= usable;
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
  return with_batch(settings, *std::prev(end), rows);
}

std::string what_would_fit(const StepSettings& asked, const BytesFor& bytes_for, int64_t usable) {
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
    if (const auto smaller = largest_that_fits(s, s.rows(), s.batch, bytes_for, usable)) {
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

void check_parameters_fit(const Backend& backend, const Config& config) {
  constexpr int64_t kBytesPerParameter = 16;
  if (const int64_t needed = kBytesPerParameter * config.parameter_count();
      needed > usable_bytes(backend)) {
    reject("for its weights and optimizer alone, this model {}; use a smaller one",
           describe_shortfall(backend, needed));
  }
}

StepSettings fit_batch(StepSettings settings, const BatchRequest& request,
                       const BytesFor& bytes_for, int64_t usable,
                       const std::function<std::string(int64_t)>& shortfall) {
  const int64_t most_rows = kMaxBatchTokens / settings.seq;
  const int64_t batch = request.batch.value_or(1);
  if (batch > most_rows) {
    reject("--batch {} × --seq {}: a micro-batch holds at most {} tokens", batch, settings.seq,
           kMaxBatchTokens);
  }
  const int64_t tokens = request.tokens_per_step.value_or(0);
  if (tokens % (batch * settings.seq) != 0 || tokens > kMaxStepTokens) {
    reject("--tokens-per-step {}: expected a multiple of --batch × --seq = {}, up to {}", tokens,
           batch * settings.seq, kMaxStepTokens);
  }
  const int64_t rows = tokens / settings.seq;
  settings = with_batch(settings, batch, rows);
  if (const int64_t needed = bytes_for(settings); needed > usable) {
    reject("this run {}. {}", shortfall(needed), what_would_fit(settings, bytes_for, usable));
  }
  if (request.batch) return settings;
  return largest_that_fits(settings, rows, most_rows, bytes_for, usable).value_or(settings);
}

}  // namespace kiln
