#pragma once

#include "data/examples.h"
#include "infer/batch_generator.h"
#include "infer/hellaswag.h"

namespace kiln {

/// Answers each example's last turn greedily, from all that comes before it. An answer is right if
/// it is the example's own, apart from white space at its ends, and the model then stops.
[[nodiscard]] Score score_exact_match(const Compute& compute, const ModelSource& model,
                                      const Examples& examples, const BatchLimits& limits = {});

}  // namespace kiln
