#pragma once

#include "cuda/runtime/launch.cuh"

namespace kiln::cuda {

/// A product in fp32 or bf16 of any size: by cuBLASLt where it has an algorithm, or else in tiles.
void multiply(Launch& launch, const Gemm& gemm, const Tensor& workspace = {});

}  // namespace kiln::cuda
