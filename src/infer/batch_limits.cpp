#include "infer/batch_limits.h"

#include <algorithm>

#include "core/check.h"
#include "core/format_bytes.h"
#include "system/log.h"

namespace kiln {

BatchLimits limits_for(const std::vector<CompletionRequest>& requests, BatchLimits limits) {
  limits.sequences = std::clamp<int64_t>(std::ssize(requests), 1, limits.sequences);
  limits.longest = 1;
  for (const CompletionRequest& request : requests)
    limits.longest = std::max(limits.longest, std::ssize(request.prompt) + request.max_tokens);
  return limits;
}

int64_t longest_burst(const Backend& backend) { return backend.info().is_gpu ? kPageTokens : 1; }

StepSizes step_sizes(const Backend& backend, const Config& config, const BatchLimits& limits) {
  const bool gpu = backend.info().is_gpu;
  const int64_t longest = std::min(config.context, limits.longest);
  // Beside a token for each sequence, a step has room for a part of a prompt. That part is short
  // enough that the others hardly notice it.
  const int64_t prompt_part = std::min<int64_t>(gpu ? 1024 : 128, limits.sequences * longest);
  return {.sequences = limits.sequences,
          .step_tokens = limits.sequences + prompt_part,
          .step_logits = limits.sequences + 64,
          .longest = longest,
          .pages = limits.sequences * ceil_div(longest, kPageTokens),
          .burst = limits.burst.value_or(gpu ? 8 : 1),
          .graph = limits.graph,
          .snapshots = limits.prefix_cache && config.is_recurrent()
                           ? std::max<int64_t>(limits.sequences / 2, 4)
                           : 0,
          .fp8_cache = limits.fp8_cache};
}

StepSizes step_sizes_that_fit(const Compute& compute, const InferenceWeights& source,
                              const BatchLimits& limits) {
  constexpr int64_t kUsualSequence = 2048;
  const Config& config = source.config();
  StepSizes sizes = step_sizes(*compute.backend, config, limits);
  const int64_t most_pages = std::exchange(sizes.pages, 1);
  // The pages of a model with no attention are empty.
  const int64_t page_bytes = std::max<int64_t>(
      kPageTokens * config.cached_per_token() * (limits.fp8_cache ? 1 : size_of(compute.dtype)), 1);
  const int64_t longest_pages = ceil_div(sizes.longest, kPageTokens);
  const int64_t usual_pages =
      std::max(longest_pages, limits.sequences * kUsualSequence / kPageTokens);
  const int64_t left = usable_bytes(*compute.backend) - generation_bytes(compute, source, sizes);
  const int64_t room = std::max<int64_t>(left / 2 / page_bytes, 1);
  sizes.pages = std::min(most_pages, limits.cache_mib ? (*limits.cache_mib << 20) / page_bytes
                                                      : std::min(usual_pages, room));
  if (sizes.pages == 0)
    reject("--cache-memory is too small: {} tokens take {}", kPageTokens, format_bytes(page_bytes));
  if (sizes.pages < longest_pages) {
    sizes.longest = sizes.pages * kPageTokens;
    notice_once(fmt::format(
        "the context is {} tokens, since the cache holds no more; --cache-memory sets its size",
        sizes.longest));
  }
  return sizes;
}

int64_t generation_bytes(const Compute& compute, const InferenceWeights& source,
                         const StepSizes& sizes) {
  return plan_bytes(compute, [&](Executor& executor) {
    const Weights weights = source.load(executor);
    const StepRunner runner(executor, weights, sizes, source.config().vocab);
  });
}

}  // namespace kiln
