#pragma once

#include "cuda/kernels/gelu.cuh"
#include "cuda/kernels/swiglu.cuh"
#include "ops/decode.h"

namespace kiln::cuda {

/// What becomes of a decoding matmul's sums.
struct DecodeOutputs {
  GradRef y;
  const bf16* bias;
  const bf16* factors;  ///< From the first that is used.
  int factor_stride, outputs;
  bool gelu, gated;

  static DecodeOutputs of(const DecodeMatmul& op) {
    return {GradRef::of(op.y, false),
            op.layer.bias.as<bf16>(),
            op.factors.as<bf16>() + op.first_factor,
            op.factors ? static_cast<int>(op.factors.cols()) : 0,
            static_cast<int>(op.outputs()),
            op.layer.gelu,
            op.layer.gated};
  }

  [[nodiscard]] __device__ float bias_at(int weight_row) const {
    return bias != nullptr ? static_cast<float>(bias[weight_row]) : 0;
  }

  /// `next` is the sum of the next output, which is a gate's value. Both have their bias.
  __device__ void store(int row, int output, float sum, float next) const {
    const int64_t place = int64_t{row} * outputs + output;
    if (gated) {
      if (output % 2 == 0)
        y.put(place / 2,
              gelu ? SwigluPoint<bf16, true>(sum, next).y() : SwigluPoint<bf16>(sum, next).y());
    } else if (factors != nullptr) {
      y.put(place,
            cuda::gelu<bf16>(sum) * static_cast<float>(factors[row * factor_stride + output]));
    } else {
      y.put(place, gelu ? cuda::gelu<bf16>(sum) : sum);
    }
  }
};

}  // namespace kiln::cuda
