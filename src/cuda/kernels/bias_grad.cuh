#pragma once

#include "cuda/kernels/pack.cuh"
#include "ops/matmul.h"

namespace kiln::cuda {

/// Column sums are formed in two stages, without atomics: a kernel leaves `count` partial rows, and
/// `finish_column_sums` adds them in order. A row holds `cols` values for each destination.
struct PartialSums {
  static constexpr int kMaxDestinations = 3;
  float* data;
  int64_t count;
  int64_t cols;
  int destinations;
  GradRef to[kMaxDestinations];

  [[nodiscard]] __device__ float* row(int64_t index, int destination = 0) const {
    return data + (index * destinations + destination) * cols;
  }
};

/// Takes the scratch for partial sums. An empty destination is summed but not stored.
[[nodiscard]] PartialSums make_partial_sums(const Launch& launch, int64_t count, int64_t cols,
                                            std::initializer_list<Tensor> destinations,
                                            bool accumulate);
void finish_column_sums(const Launch& launch, const PartialSums& sums);

/// The BiasGrad op, for variants of other ops that end with it. With no dbias it does nothing.
void sum_columns(const Launch& launch, const BiasGrad& op, int threads = 256);

}  // namespace kiln::cuda
