// A frozen matrix and its scale never change, so its cast to FP8 for the backward pass can be made
// once. It takes a byte for each weight, and has the bits that each use would otherwise compute.
// The forward pass must round anew in each step. See Fp8Dither.
#pragma once

#include "model/weights.h"

namespace kiln {

/// Gives the frozen matrices of the token mixers and the dense MLPs room for their casts.
void allocate_kept_casts(const Executor& executor, Weights& w);

/// Precedes the first step. It finds these matrices' scales itself, whatever a checkpoint has.
void fill_kept_casts(Executor& executor, const Weights& w);

}  // namespace kiln
