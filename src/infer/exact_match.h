#pragma once

#include "data/examples.h"
#include "infer/batch_generator.h"
#include "infer/hellaswag.h"

namespace kiln {

/// Answers each record's last turn greedily, from the prompt that generation would build. An answer
/// is right if it is the record's own, apart from white space at its ends, and the model then
/// stops.
[[nodiscard]] Score score_exact_match(const Compute& compute, const ModelSource& model,
                                      const Examples& examples, const BatchLimits& limits = {});

}  // namespace kiln
