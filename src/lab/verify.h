#pragma once

#include "core/random.h"
#include "lab/compare.h"
#include "model/weight_source.h"
#include "ops/plan.h"
#include "system/file.h"

namespace kiln::lab {

struct Finding {
  int64_t layer = -1;  ///< Negative outside the blocks.
  std::string kernel;
  std::string variant;
  Comparison comparison;
};
using Findings = std::vector<Finding>;

// The first two run the model one kernel at a time. After each, the expected output replaces the
// real one, so that an error never spreads and only the faulty kernel fails.

/// The forward and backward passes on random tokens: a GPU's against the CPU back end, and the
/// CPU's against float64.
[[nodiscard]] Findings verify_kernels(Compute compute, const WeightSource& host, int64_t batch,
                                      int64_t seq, uint64_t seed);

/// The forward pass, against a kernel verification file in either layout.
[[nodiscard]] Findings verify_activations(const Compute& compute, const WeightSource& host,
                                          const Path& path);
/// Writes such a file for random tokens, in the padded layout.
void write_activations(const Compute& compute, const WeightSource& host, int64_t batch, int64_t seq,
                       uint64_t seed, const Path& path);

/// Logits, loss and gradients against llm.c's debug state, with the limits of llm.c's tests.
[[nodiscard]] Findings verify_debug_state(const Compute& compute, const WeightSource& host,
                                          const Path& path);

/// A host tensor of uniform ids.
[[nodiscard]] Tensor random_tokens(const Shape& shape, int64_t vocab, Random random);

/// (B, T) from words 2 and 3 of a file's header, checked against the model.
[[nodiscard]] Shape batch_shape_in(const MappedFile& file, const LlmcHeader& header,
                                   const Config& config);
/// Ids at an offset in a file, checked against the model.
[[nodiscard]] Tensor tokens_in(const MappedFile& file, int64_t offset, const Shape& shape,
                               const Config& config);

}  // namespace kiln::lab
