// What the kernels for the experts' matmuls share.
#pragma once

#include "cuda/kernels/slab.cuh"
#include "ops/expert_matmul.h"
#include "ops/routing.h"

namespace kiln::cuda {

inline constexpr int kPartRows = Groups::kGpuGranule;

/// The result of the experts' matmul. Either each group of rows has its own rows of it, or, for a
/// weight's gradient, each group is summed into a matrix of its own.
struct ExpertResult {
  ExpertResult(const Groups& groups, const Tensor& y)
      : starts(groups.starts.as<int32_t>()),
        experts(static_cast<int>(groups.count())),
        cols(static_cast<int>(y.cols())),
        out(GradRef::of(y, false)) {}
  explicit ExpertResult(const ExpertWeightGrad& op) : ExpertResult(op.groups, op.dweight) {
    matrix_rows = static_cast<int>(op.dy.cols());
    out.accumulate = op.accumulate;
  }

  const int32_t* starts;
  int experts, cols;
  int matrix_rows = 0;  ///< Of each expert, for a weight's gradient.
  GradRef out;
};

struct ExpertTile {
  int expert;
  int row, rows;     ///< In the result, or for a weight's gradient in the expert's matrix.
  int column;        ///< Which of the tiles across it is.
  int first, count;  ///< The expert's group.

  [[nodiscard]] __device__ int parts() const { return (rows + kPartRows - 1) / kPartRows; }
};

/// The order in which the experts' tiles are dealt out. A tile of a weight's gradient takes as long
/// as its group is large, and routes are uneven, so there the largest groups come first.
struct ExpertOrder {
  /// By the whole block.
  __device__ void sort(const ExpertResult& result) {
    const bool is_by_size = result.matrix_rows > 0;
    for (auto e = static_cast<int>(threadIdx.x); e < result.experts;
         e += static_cast<int>(blockDim.x)) {
      const int own = result.starts[e + 1] - result.starts[e];
      int rank = is_by_size ? 0 : e;
#pragma unroll 8
      for (int other = 0; other < (is_by_size ? result.experts : 0); ++other) {
        const int count = result.starts[other + 1] - result.starts[other];
        rank += count > own || (count == own && other < e) ? 1 : 0;
      }
      experts[rank] = static_cast<uint16_t>(e);
    }
    __syncthreads();
  }

  uint16_t experts[kMostExperts];
};

/// The tile that this block gets at a turn. The deal goes back and forth, so that whoever got
/// the longest tile of one turn gets the shortest of the next.
__device__ inline int dealt_tile(int turn) {
  return static_cast<int>(turn * gridDim.x +
                          (turn % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x));
}

/// Finds the tiles, of up to `Parts` · 64 rows, that cover a result. The host does not know the
/// groups' sizes, so blocks stay resident, and each walks through the experts as it takes every so
/// many tiles. An expert's tiles follow each other, so its matrix is read from memory once.
template <int Parts>
class TileWalk {
 public:
  __device__ TileWalk(const ExpertResult& result, const ExpertOrder& order, int across)
      : result_(result), order_(order), across_(across) {
    enter(0);
  }

  /// Returns false if there is no such tile. `index` must not fall from one call to the next.
  __device__ bool find(int index, ExpertTile& tile) {
    const int band = index / across_;
    while (band >= bands_before_ + bands_) {
      if (rank_ + 1 == result_.experts) return false;
      bands_before_ += bands_;
      enter(rank_ + 1);
    }
    // An expert's tiles are about equally tall, since a short one would be bound by its reads.
    const int parts = (rows() + kPartRows - 1) / kPartRows;
    const int own = band - bands_before_;
    const int row = parts * own / bands_ * kPartRows;
    const int end = min(parts * (own + 1) / bands_ * kPartRows, rows());
    tile = {order_.experts[rank_],
            (result_.matrix_rows > 0 ? 0 : first_) + row,
            end - row,
            index - band * across_,
            first_,
            count_};
    return true;
  }

 private:
  [[nodiscard]] __device__ int rows() const {
    return result_.matrix_rows > 0 ? result_.matrix_rows : count_;
  }
  __device__ void enter(int rank) {
    rank_ = rank;
    const int expert = order_.experts[rank];
    first_ = result_.starts[expert];
    count_ = result_.starts[expert + 1] - first_;
    bands_ = (rows() + Parts * kPartRows - 1) / (Parts * kPartRows);
  }

  const ExpertResult& result_;
  const ExpertOrder& order_;
  int across_;
  int rank_ = 0, first_ = 0, count_ = 0, bands_ = 0, bands_before_ = 0;
};

/// Where a tile's first row lies in the result.
__device__ inline int64_t offset_of(const ExpertResult& result, const ExpertTile& tile) {
  return (int64_t{tile.expert} * result.matrix_rows + tile.row) * result.cols;
}

/// As `store_sums`, for a result of type T. What it adds to is loaded first, eight pairs at a time.
template <class T>
__device__ void store_sums_as(T* to, bool add, int stride, int rows, int cols, const float* sums,
                              float factor) {
  constexpr int kAtOnce = 8;
  const auto is_inside = [&](int pair) {
    return Slab::row_of(pair) < rows && Slab::col_of(pair) < cols;
  };
  const auto place = [&](int pair) {
    return to + Slab::row_of(pair) * stride + Slab::col_of(pair);
  };
#pragma unroll
  for (int first = 0; first < Slab::kPairs; first += kAtOnce) {
    Pack<T, 2> before[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      before[i] = add && is_inside(first + i) ? Pack<T, 2>::load(place(first + i)) : Pack<T, 2>{};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float* two = sums + 2 * (first + i);
      if (is_inside(first + i))
        Pack<T, 2>::of({{factor * two[0] + before[i][0], factor * two[1] + before[i][1]}})
            .store(place(first + i));
    }
  }
}

/// Stores a warp's 16 × 64 sums, from the tile's `row` and the result's `col` on. The result's rows
/// must be aligned pairs.
__device__ inline void store_sums(const ExpertResult& result, const ExpertTile& tile, int row,
                                  int col, const float* sums, float factor) {
  const int64_t at = offset_of(result, tile) + int64_t{row} * result.cols + col;
  const auto store = [&](auto* all) {
    store_sums_as(all + at, result.out.accumulate, result.cols, tile.rows - row, result.cols - col,
                  sums, factor);
  };
  result.out.is_bf16 ? store(static_cast<bf16*>(result.out.data))
                     : store(static_cast<float*>(result.out.data));
}

}  // namespace kiln::cuda
