#pragma once

#include "ops/matmul.h"

namespace kiln::cpu {

/// A matmul for generation, in which each output is one dot product. Unlike BLAS, it packs nothing,
/// so a few rows cost no more than reading the weights. Its sums have one order however many rows
/// and threads there are, so a row's result does not depend on the rows beside it. The weight may
/// be in bf16, which gives the same bits as its fp32 copy would.
void dot_matmul(const Matmul& op);

}  // namespace kiln::cpu
