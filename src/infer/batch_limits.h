#pragma once

#include "infer/completion.h"
#include "infer/loaded_model.h"
#include "infer/step_runner.h"

namespace kiln {

struct BatchLimits {
  int64_t sequences = 32;  ///< The most that run at once.
  /// The cache's memory. By default it holds 2048 tokens for each sequence and at least one whole
  /// context, but takes no more than half of the memory that the model leaves.
  std::optional<int64_t> cache_mib{};
  int64_t longest = INT32_MAX;  ///< No sequence will have more tokens, so the cache may be smaller.
  /// Steps that follow each other on the device, while no sequence joins or leaves. By default it
  /// is 8 on a GPU and 1 on the CPU.
  std::optional<int64_t> burst{};
  bool graph = true;
  bool shares_prefixes = true;  ///< Neighbours that begin alike share those pages.
  /// A prompt takes over the pages of any earlier sequence that began alike. On a GPU that can
  /// change the rounding, so that a seed need not give its text again.
  bool prefix_cache = false;
  bool fp8_cache = false;  ///< Keys and values are kept in E4M3.
};

/// The limits with `longest` and `sequences` lowered to what these requests need.
[[nodiscard]] BatchLimits limits_for(const std::vector<CompletionRequest>& requests,
                                     BatchLimits limits);

/// The `burst` for samples that start together, so that none waits to join.
[[nodiscard]] int64_t longest_burst(const Backend& backend);

/// With pages for all sequences at their longest.
[[nodiscard]] StepSizes step_sizes(const Backend& backend, const Config& config,
                                   const BatchLimits& limits);

/// With as many pages as the limits and the device's free memory allow, beside the model.
[[nodiscard]] StepSizes step_sizes_that_fit(const Compute& compute, const InferenceWeights& source,
                                            const BatchLimits& limits);

/// The device memory that a model and its steps take.
[[nodiscard]] int64_t generation_bytes(const Compute& compute, const InferenceWeights& source,
                                       const StepSizes& sizes);

}  // namespace kiln
