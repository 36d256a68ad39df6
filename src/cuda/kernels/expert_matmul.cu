// The experts' matmuls on any card. cuBLAS's grouped matmul needs the groups' sizes on the host,
// which a step's graph does not have.

#include <cuda_fp8.h>
#include "cuda/kernels/expert_tiles.cuh"
#include "cuda/kernels/tile.cuh"
#include "cuda/kernels/tile_pipeline.cuh"

namespace kiln::cuda {
namespace {

/// One factor of a product. Its rows run along the sum, or else each row is one term of it.
struct Factor {
  const void* data;
  DType dtype;
  Inner layout;
  int64_t stride;
  int64_t expert_step;  ///< From one expert's matrix to the next; 0 for grouped rows.
  bool is_packed;

  static Factor of(const Tensor& tensor, Inner layout, int64_t expert_step = 0) {
    return {tensor.data(), tensor.dtype(),
            layout,        tensor ? tensor.cols() : 0,
            expert_step,   tensor && rows_are_packed(tensor)};
  }
};

struct Product {
  Factor a, b;
  int depth;  ///< 0 if the sum runs over a group's rows, or if there is no product.
};

struct Problem {
  ExpertResult result;
  Product main, term{};
  float factor = 1;
  const Fp8Scale *a_scale = nullptr, *b_scale = nullptr;
};

/// What a tile reads of a factor: `count` of its rows or columns from `first` on, along a sum of
/// `depth`.
struct Strip {
  __device__ Strip(const Problem& p, const Product& product, bool is_left, const ExpertTile& tile,
                   int col)
      : factor(is_left ? product.a : product.b),
        count(is_left ? tile.rows : p.result.cols - col),
        depth(p.result.matrix_rows > 0 ? tile.count : product.depth) {
    const int64_t first = is_left ? tile.row : col;
    offset = tile.expert * factor.expert_step +
             (p.result.matrix_rows > 0 ? tile.first * factor.stride : 0) +
             (is_along() ? first * factor.stride : first);
  }

  [[nodiscard]] __device__ bool is_along() const { return factor.layout == Inner::kAlongRows; }

  /// The part from its row or column `first` and the term `k` on, as it lies in memory.
  template <class T>
  [[nodiscard]] __device__ Matrix<const T> from(int first, int k) const {
    const T* all = static_cast<const T*>(factor.data) + offset;
    return is_along() ? Matrix<const T>{all + first * factor.stride + k, factor.stride,
                                        count - first, depth - k}
                      : Matrix<const T>{all + k * factor.stride + first, factor.stride, depth - k,
                                        count - first};
  }

  const Factor& factor;
  int count, depth;
  int64_t offset;
};

Product product_of(const Tensor& x, const Tensor& stack, const Groups& groups, bool is_gradient) {
  return {Factor::of(x, Inner::kAlongRows),
          Factor::of(stack, is_gradient ? Inner::kDownColumns : Inner::kAlongRows,
                     stack.size() / groups.count()),
          static_cast<int>(x ? x.cols() : 0)};
}

Problem problem_of(const ExpertMatmul& op) {
  return {{op.groups, op.y},
          product_of(op.x, op.weight, op.groups, op.is_gradient),
          product_of(op.term.left, op.term.right, op.groups, op.is_gradient),
          op.factor};
}

Problem problem_of(const Fp8ExpertMatmul& op) {
  const Fp8Product& product = op.product;
  Product main = product_of(product.a, product.b, op.groups, false);
  if (op.is_gradient) main.b.expert_step = main.depth;
  return {{op.groups, op.y},
          main,
          product_of(op.term.left, op.term.right, op.groups, op.is_gradient),
          1,
          static_cast<const Fp8Scale*>(product.a_scale.data()),
          static_cast<const Fp8Scale*>(product.b_scale.data())};
}

Problem problem_of(const ExpertWeightGrad& op) {
  return {ExpertResult(op),
          {Factor::of(op.dy, Inner::kDownColumns), Factor::of(op.x, Inner::kDownColumns), 0}};
}

// The `mma` variant has tiles of 128 × 128, in which each of eight warps takes 32 × 64.

constexpr int kThreads = 256;
constexpr int kSide = 128;
constexpr int kStages = 3;

struct Stage {
  SquareTile a[2], b[2];
};

/// A thread's part in copying a strip, stage by stage.
template <Inner Layout>
class Feed {
 public:
  __device__ explicit Feed(const Strip& strip) : is_packed_(strip.factor.is_packed) {
    const Matrix<const bf16> from = strip.from<bf16>(0, 0);
    at_ = from.data + row() * from.stride + 8 * chunk();
    stride_ = static_cast<int>(from.stride);
    rows_ = static_cast<int>(from.rows) - row();
    cols_ = static_cast<int>(from.cols) - 8 * chunk();
  }

  __device__ void fetch(SquareTile (&to)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pass_row = i % 2 * (kThreads / 8);
      const int down = pass_row + (kAlong ? i / 2 * kTileCols : 0);
      const int right = kAlong ? 0 : i / 2 * kTileCols;
      const int left = down < rows_ ? cols_ - right : 0;
      const bf16* source = at_ + (down * stride_ + right);
      const uint32_t offset = swizzled(0, row(), chunk()) + pass_row * kRowBytes;
      if (is_packed_) {
        fetch_pack(to[i / 2].address() + offset, source, left > 0);
        continue;
      }
      auto* place = reinterpret_cast<bf16*>(to[i / 2].bytes + offset);
#pragma unroll 1
      for (int j = 0; j < 8; ++j) place[j] = j < left ? source[j] : bf16{0.0F};
    }
    at_ += kAlong ? kTileCols : kTileCols * stride_;
    (kAlong ? cols_ : rows_) -= kTileCols;
  }

 private:
  static constexpr bool kAlong = Layout == Inner::kAlongRows;

  __device__ static int row() { return static_cast<int>(threadIdx.x / 8); }
  __device__ static int chunk() { return static_cast<int>(threadIdx.x % 8); }

  const bf16* at_;
  int stride_;
  int rows_, cols_;  ///< From `at_` to the strip's ends.
  bool is_packed_;
};

template <Inner LayoutA, Inner LayoutB>
__device__ void multiply_stage(TileSum (&sums)[2], const Stage& stage, int warp) {
  constexpr bool kAlong = LayoutB == Inner::kAlongRows;
  const uint32_t a_tile = stage.a[warp / 4].address();
  const uint32_t b_tile = stage.b[warp % 2].address();
#pragma unroll
  for (int step = 0; step < Slab::kSteps; ++step) {
    uint32_t a[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slab = warp / 2 % 2 * 2 + i;
      LayoutA == Inner::kAlongRows
          ? load_blocks(a[i], Slab::in_rows(a_tile + slab * kWarpRows * kRowBytes, step))
          : load_transposed_blocks(a[i], Slab::in_columns(a_tile, slab, step));
    }
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      uint32_t b[4];
      kAlong
          ? load_blocks(b, Slab::in_rows(b_tile + part * kWarpRows * kRowBytes, step))
          : load_transposed_blocks(b, Slab::in_rows(b_tile + step * kInnerStep * kRowBytes, part));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        multiply_add(sums[i] + 8 * part, a[i], b[0], b[kAlong ? 2 : 1]);
        multiply_add(sums[i] + 8 * part + 4, a[i], b[kAlong ? 1 : 2], b[3]);
      }
    }
  }
}

template <Inner LayoutA, Inner LayoutB>
__global__ void __launch_bounds__(kThreads, 2) mma_kernel(const __grid_constant__ Problem p) {
  auto& stages = shared_layout<Stage[kStages]>();
  const int warp = warp_index();
  __shared__ ExpertOrder order;
  order.sort(p.result);
  TileWalk<kSide / kPartRows> walk(p.result, order, (p.result.cols + kSide - 1) / kSide);
  ExpertTile tile{};
  for (int turn = 0; walk.find(dealt_tile(turn), tile); ++turn) {
    const int col = tile.column * kSide;
    const int main_stages = (Strip(p, p.main, true, tile, col).depth + kTileCols - 1) / kTileCols;
    const int count = main_stages + (p.term.depth + kTileCols - 1) / kTileCols;
    Feed<LayoutA> a({p, p.main, true, tile, col});
    Feed<LayoutB> b({p, p.main, false, tile, col});
    const auto fetch = [&](int stage, int slot) {
      if (stage == main_stages) {
        a = Feed<LayoutA>({p, p.term, true, tile, col});
        b = Feed<LayoutB>({p, p.term, false, tile, col});
      }
      a.fetch(stages[slot].a);
      b.fetch(stages[slot].b);
    };
    const int own_row = warp / 2 * 2 * kWarpRows;
    const int own_col = col + warp % 2 * kTileCols;
    TileSum sums[2]{};
    __syncthreads();  // The last tile's stages have been read.
    FetchRing<WarpMma, kStages, decltype(fetch)> ring(count, fetch);
    for (int stage = 0; stage < count; ++stage) {
      const int slot = ring.await();
      ring();
      if (own_row < tile.rows && own_col < p.result.cols)
        multiply_stage<LayoutA, LayoutB>(sums, stages[slot], warp);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      store_sums(p.result, tile, own_row + i * kWarpRows, own_col, sums[i], p.factor);
  }
}

template <class TypedOp>
bool by_mma(Launch& launch, const TypedOp& op) {
  using enum Inner;
  const Problem p = problem_of(op);
  if (p.main.a.dtype != DType::kBF16 || p.result.cols % 2 != 0 ||
      same_bits<uintptr_t>(p.result.out.data) % 8 != 0)
    return false;
  auto* kernel = p.main.b.layout == kAlongRows ? mma_kernel<kAlongRows, kAlongRows>
                                               : mma_kernel<kAlongRows, kDownColumns>;
  launch(p.main.a.layout == kAlongRows ? kernel : mma_kernel<kDownColumns, kDownColumns>,
         {2 * int64_t{launch.multiprocessors()}, kThreads, kStages * sizeof(Stage)}, p);
  return true;
}

// The `tiled` variant takes any shape and format, in plain fp32 arithmetic.

__device__ void load_square(Tile& to, const Strip& strip, int k) {
  const DType dtype = strip.factor.dtype;
  if (dtype == DType::kBF16) {
    to.load(strip.from<bf16>(0, k), 0, 0);
  } else if (dtype == DType::kE4M3) {
    to.load(strip.from<__nv_fp8_e4m3>(0, k), 0, 0);
  } else if (dtype == DType::kE5M2) {
    to.load(strip.from<__nv_fp8_e5m2>(0, k), 0, 0);
  } else {
    to.load(strip.from<float>(0, k), 0, 0);
  }
}

__device__ void add_product(Fragment& sum, const Strip& a, const Strip& b) {
  __shared__ Tile left;
  __shared__ Tile right;
  for (int k = 0; k < a.depth; k += kTile) {
    load_square(left, a, k);
    load_square(right, b, k);
    if (b.is_along()) {
      multiply_add<false, true>(sum, left, right);
    } else {
      a.is_along() ? multiply_add<false, false>(sum, left, right)
                   : multiply_add<true, false>(sum, left, right);
    }
  }
}

__global__ void __launch_bounds__(kTileThreads) tiled_kernel(const __grid_constant__ Problem p) {
  const float inverse = p.a_scale != nullptr ? p.a_scale->inverse * p.b_scale->inverse : 1;
  __shared__ ExpertOrder order;
  order.sort(p.result);
  TileWalk<1> walk(p.result, order, (p.result.cols + kTile - 1) / kTile);
  ExpertTile tile{};
  for (int turn = 0; walk.find(dealt_tile(turn), tile); ++turn) {
    const int col = tile.column * kTile;
    Fragment sum;
    add_product(sum, {p, p.main, true, tile, col}, {p, p.main, false, tile, col});
    Fragment::for_each([&](int i, int j) { sum.at[i][j] *= inverse; });
    if (p.term.depth > 0)
      add_product(sum, {p, p.term, true, tile, col}, {p, p.term, false, tile, col});
    Fragment::for_each([&](int i, int j) {
      if (Fragment::row(i) < tile.rows && col + Fragment::col(j) < p.result.cols)
        p.result.out.put(offset_of(p.result, tile) + int64_t{Fragment::row(i)} * p.result.cols +
                             col + Fragment::col(j),
                         p.factor * sum.at[i][j]);
    });
  }
}

template <class TypedOp>
bool tiled(Launch& launch, const TypedOp& op) {
  launch(tiled_kernel, {4 * int64_t{launch.multiprocessors()}, kTileThreads}, problem_of(op));
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("mma", by_mma<ExpertMatmul>, {"granule", "left", "right", "factor", "is_gradient"}),
       variant("tiled", tiled<ExpertMatmul>, {"granule", "left", "right", "factor", "is_gradient"}),
       variant("tiled", tiled<Fp8ExpertMatmul>, {"granule", "left", "right", "is_gradient"},
               Use::kLastResort),
       variant("mma", by_mma<ExpertWeightGrad>, {"granule", "accumulate"}),
       variant("tiled", tiled<ExpertWeightGrad>, {"granule", "accumulate"})});
});

}  // namespace
}  // namespace kiln::cuda
