// The experts' matmuls, built as gemm.cuh's is. Here a tile has 128 columns and one to three parts
// of 64 rows, so that a group wastes only what fills up its last part. An adapter's term joins the
// sum as further stages. Pairs of blocks that share their reads are no faster here.

#include "cuda/hopper/gemm_fp8.cuh"
#include "cuda/kernels/expert_tiles.cuh"

namespace kiln::cuda::hopper {
namespace {

constexpr int kParts = 3;
constexpr int kCols = 128;
constexpr int kChunks = kCols / kTileCols;

struct Shared {
  SharedTile<kParts * kPartRows> a[kGemmStages];
  SharedTile<kCols> b[kGemmStages];
  WarpBuffers buffers[kConsumerWarps];
  Ring<kGemmStages> ring;
  ExpertOrder order;
};

/// How the operands lie. FP8 ones are passed as bf16 of half the width.
template <Inner LayoutA, Inner LayoutB, DType FormatA = DType::kBF16>
struct Form {
  static constexpr Inner kA = LayoutA, kB = LayoutB;

  static constexpr DType kFormat = FormatA;
  static constexpr bool kSumsRows = LayoutA == Inner::kDownColumns;
};

/// Of a term's right factor. Only in FP8 does a gradient's weight come transposed.
template <class F>
constexpr Inner kTermLayout = F::kFormat == DType::kE5M2 ? Inner::kDownColumns : F::kB;

struct Factors {
  CUtensorMap a, b;
  int stages;
  int expert_step;  ///< If the experts' matrices lie side by side in b: the columns of each.
};

struct Problem {
  Factors main, term;
  CUtensorMap out;
  ExpertResult result;
  ProductScales scales;
  float factor;

  [[nodiscard]] __device__ int across() const { return (result.cols + kCols - 1) / kCols; }
  template <class F>
  [[nodiscard]] __device__ int main_stages(const ExpertTile& tile) const {
    return F::kSumsRows ? tile.count / kGemmDepth : main.stages;
  }
};

template <Inner LayoutA, Inner LayoutB>
__device__ void copy_stages(const Factors& from, const ExpertTile& tile, int stages, Shared& shared,
                            uint32_t& turn) {
  constexpr bool kSumsRows = LayoutA == Inner::kDownColumns;

  const int col = tile.column * kCols;
  const int batch = kSumsRows || from.expert_step > 0 ? 0 : tile.expert;
#pragma unroll 1
  for (int k = kSumsRows ? tile.first : 0; stages > 0; --stages, k += kGemmDepth, ++turn) {
    shared.ring.wait_empty(turn);
    Barrier& full = shared.ring.full(turn);
    full.arrive_expecting((tile.parts() * kPartRows + kCols) * kRowBytes);
    const uint32_t slot = turn % kGemmStages;
#pragma unroll 1
    for (int row = 0; row < tile.rows; row += kPartRows) {
      const Coordinates at =
          kSumsRows ? Coordinates{tile.row + row, k} : Coordinates{k, tile.row + row};
      load_tile(shared.a[slot].address(row), from.a, at, full);
    }
    if constexpr (LayoutB == Inner::kAlongRows) {
      load_tile(shared.b[slot].address(), from.b, {tile.expert * from.expert_step + k, col, batch},
                full);
    } else {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        load_tile(shared.b[slot].address(chunk * kGemmDepth), from.b,
                  {col + chunk * kTileCols, k, batch}, full);
    }
  }
}

template <class F>
__device__ void copy_operands(const Problem& p, Shared& shared) {
  TileWalk<kParts> walk(p.result, shared.order, p.across());
  ExpertTile tile{};
  uint32_t turn = 0;
  for (int i = 0; walk.find(dealt_tile(i), tile); ++i) {
    copy_stages<F::kA, F::kB>(p.main, tile, p.main_stages<F>(tile), shared, turn);
    if constexpr (!F::kSumsRows)
      copy_stages<F::kA, kTermLayout<F>>(p.term, tile, p.term.stages, shared, turn);
  }
}

/// A warp of one of the two warpgroups that take turns at the tensor cores.
template <class F>
class Consumer {
 public:
  __device__ Consumer(const Problem& p, Shared& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  __device__ void run() {
    TileWalk<kParts> walk(p_.result, shared_.order, p_.across());
    ExpertTile tile{};
    bool has_next = walk.find(dealt_tile(0), tile);
    for (int i = 0; has_next; ++i) {
      const ExpertTile own = tile;
      has_next = walk.find(dealt_tile(i + 1), tile);
      if (i % 2 != warp_ / 4) {
        turn_ += p_.main_stages<F>(own) + p_.term.stages;
        continue;
      }
      // The shuffle tells the compiler that the warp takes one branch.
      const int parts = __shfl_sync(kAllLanes, own.parts(), 0);
      if (parts == 3) take<3>(own, i > 0, has_next);
      if (parts == 2) take<2>(own, i > 0, has_next);
      if (parts == 1) take<1>(own, i > 0, has_next);
    }
    wait_stores_written();
  }

 private:
  template <int Parts>
  using Sums = float[Parts][kCols / 2];

  template <int Parts>
  __device__ void take(const ExpertTile& tile, bool follows, bool is_followed) {
    Sums<Parts> sums{};
    pin_all(sums);
    const int group = warp_ / 4;
    if (follows) named_barrier(1 + group, 2 * kWarpgroup);
    int stages = __shfl_sync(kAllLanes, p_.main_stages<F>(tile), 0);
    float factor = p_.factor;
    if constexpr (F::kFormat == DType::kBF16) {
      multiply<F::kB, F::kFormat>(sums, stages += p_.term.stages);
    } else {
      multiply<F::kB, F::kFormat>(sums, stages);
      factor = p_.scales.inverse();
      if (p_.term.stages > 0) {
        finish(sums, stages);
        scale(sums, factor);
        factor = 1;
        multiply<kTermLayout<F>, DType::kBF16>(sums, stages = p_.term.stages);
      }
    }
    if (is_followed) arrive_at_barrier(2 - group, 2 * kWarpgroup);
    finish(sums, stages);
    store(tile, sums, factor);
  }

  /// Leaves the last stage in flight, so that the other warpgroup can start without a gap.
  template <Inner LayoutB, DType Format, int Parts>
  __device__ void multiply(Sums<Parts>& sums, int stages) {
    for (int stage = 0; stage < stages; ++stage, ++turn_) {
      const uint32_t slot = turn_ % kGemmStages;
      shared_.ring.wait_full(turn_);
      begin_matmuls();
#pragma unroll
      for (int step = 0; step < Slab::kSteps; ++step) {
#pragma unroll
        for (int part = 0; part < Parts; ++part)
          add_matmul<F::kA, LayoutB, Format>(
              sums[part], operand<F::kA>(shared_.a[slot].address(part * kPartRows), step),
              operand<LayoutB>(shared_.b[slot].address(), step));
      }
      commit_matmuls();
      wait_matmuls<1>();
      if (stage > 0) release(turn_ - 1);
    }
  }

  template <int Parts>
  __device__ void finish(Sums<Parts>& sums, int stages) const {
    wait_matmuls<0>();
    if (stages > 0) release(turn_ - 1);
    pin_all(sums);
  }

  __device__ void release(uint32_t turn) const {
    if (lane_index() == 0) shared_.ring.empty(turn).arrive();
  }

  template <int Parts>
  __device__ static void pin_all(Sums<Parts>& sums) {
#pragma unroll
    for (auto& part : sums) pin(part);
  }

  template <int Parts>
  __device__ static void scale(Sums<Parts>& sums, float factor) {
#pragma unroll
    for (int i = 0; i < Parts * kCols / 2; ++i) sums[i % Parts][i / Parts] *= factor;
    pin_all(sums);
  }

  template <int Parts>
  __device__ void store(const ExpertTile& tile, const Sums<Parts>& sums, float factor) {
    const GradRef& out = p_.result.out;
#pragma unroll
    for (int slab = 0; slab < Parts * kChunks; ++slab) {
      const float* values = sums[slab / kChunks] + slab % kChunks * 2 * Slab::kPairs;
      const int row = slab / kChunks * kPartRows + warp_ % 4 * kWarpRows;
      const int col = tile.column * kCols + slab % kChunks * kTileCols;
      if (row >= tile.rows || col >= p_.result.cols) continue;
      if (F::kSumsRows && (out.accumulate || !out.is_bf16)) {
        store_sums(p_.result, tile, row, col, values, factor);
      } else {
        write_slab<kWarpBuffers - 1>(Slab::of(values, factor), p_.out,
                                     {col, tile.row + row, F::kSumsRows ? tile.expert : 0},
                                     shared_.buffers[warp_][stores_++ % kWarpBuffers].address());
      }
    }
  }

  const Problem& p_;
  Shared& shared_;
  int warp_;
  uint32_t turn_ = 0;  ///< The stages that both warpgroups have taken from the ring.
  uint32_t stores_ = 0;
};

template <class F>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    experts_kernel(const __grid_constant__ Problem p) {
  auto& shared = shared_layout<Shared>();
  if (threadIdx.x == 0) shared.ring.init(1, 4);
  publish_shared();
  await_previous_kernel();
  shared.order.sort(p.result);  // Its barrier also makes the ring ready for all.
  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    shrink_registers<40>();
    if (threadIdx.x == kConsumerWarps * kWarp) copy_operands<F>(p, shared);
  } else {
    grow_registers<232>();
    Consumer<F>(p, shared, warp).run();
  }
}

/// `b_batches` is the number of matrices that lie one after the other in b.
Factors factors_of(const Tensor& a, const Tensor& b, Inner layout_b, int64_t b_batches) {
  if (!a) return {};
  return {tensor_map(a, kPartRows),
          tensor_map(b, layout_b == Inner::kAlongRows ? kCols : kGemmDepth, b_batches),
          static_cast<int>(ceil_div(a.cols(), kGemmDepth)), 0};
}

/// All but the factors.
Problem problem_of(const ExpertResult& result, const Tensor& out) {
  return {.main = {},
          .term = {},
          .out = out.dtype() == DType::kBF16
                     ? tensor_map(out, kWarpRows, result.matrix_rows > 0 ? result.experts : 1)
                     : CUtensorMap{},
          .result = result,
          .scales = {},
          .factor = 1};
}

template <class F>
void run(const Launch& launch, const Problem& p) {
  launch(experts_kernel<F>,
         {launch.multiprocessors(), 3 * kWarpgroup, sizeof(Shared), Start::kEarly}, p);
}

using enum Inner;

bool in_bf16(Launch& launch, const ExpertMatmul& op) {
  if (!gemm_can_take(launch, op.x, op.weight, op.term.left, op.term.right, op.y) ||
      op.groups.granule % kPartRows != 0)
    return false;
  const Inner layout = op.is_gradient ? kDownColumns : kAlongRows;
  Problem p = problem_of({op.groups, op.y}, op.y);
  p.main = factors_of(op.x, op.weight, layout, op.groups.count());
  p.term = factors_of(op.term.left, op.term.right, layout, op.groups.count());
  p.factor = op.factor;
  op.is_gradient ? run<Form<kAlongRows, kDownColumns>>(launch, p)
                 : run<Form<kAlongRows, kAlongRows>>(launch, p);
  return true;
}

bool in_fp8(Launch& launch, const Fp8ExpertMatmul& op) {
  const Fp8Product& product = op.product;
  if (!fp8_gemm_can_take(launch, product, op.term.left, op.term.right, op.y) ||
      op.groups.granule % kPartRows != 0 ||
      product.a.dtype() != (op.is_gradient ? DType::kE5M2 : DType::kE4M3))
    return false;
  Problem p = problem_of({op.groups, op.y}, op.y);
  // A last stage that reaches into the next expert's columns meets zeros in a.
  p.main = factors_of(in_pairs(product.a), in_pairs(product.b), kAlongRows,
                      op.is_gradient ? 1 : op.groups.count());
  if (op.is_gradient) p.main.expert_step = static_cast<int>(product.a.cols() / 2);
  p.term = factors_of(op.term.left, op.term.right, op.is_gradient ? kDownColumns : kAlongRows,
                      op.groups.count());
  p.scales = ProductScales::of(product);
  op.is_gradient ? run<Form<kAlongRows, kAlongRows, DType::kE5M2>>(launch, p)
                 : run<Form<kAlongRows, kAlongRows, DType::kE4M3>>(launch, p);
  return true;
}

bool weight_grad(Launch& launch, const ExpertWeightGrad& op) {
  if (!gemm_can_take(launch, op.dy, op.x) || !all_aligned(op.dweight) ||
      op.groups.granule % kPartRows != 0)
    return false;
  Problem p = problem_of(ExpertResult(op), op.dweight);
  p.main = factors_of(op.dy, op.x, kDownColumns, 1);
  run<Form<kDownColumns, kDownColumns>>(launch, p);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kHopper,
                 {variant("hopper", in_bf16, {"granule", "left", "right", "factor", "is_gradient"}),
                  variant("hopper", in_fp8, {"granule", "left", "right", "is_gradient"}),
                  variant("hopper", weight_grad, {"granule", "accumulate"})});
});

}  // namespace
}  // namespace kiln::cuda::hopper
