// A frozen layer's matmul, which an adapter's term joins as further stages. Its tiles have 256
// columns, since most models' widths are a multiple of that. Both warpgroups work on one tile, 64
// rows each. They keep a finished tile in bf16, and store it during the next one's first stages.

#include "cuda/hopper/gemm_fp8.cuh"
#include "cuda/hopper/mlp.cuh"
#include "ops/adapter.h"

namespace kiln::cuda::hopper {
namespace {

struct WideShared {
  static constexpr int kCols = 256;
  static constexpr int kChunks = kCols / kTileCols;
  SharedTile<kGemmRows> a[kGemmStages];
  SharedTile<kCols> b[kGemmStages];
  SharedTile<kWarpRows> outgoing[kConsumerWarps][2];
  Ring<kGemmStages> ring;
};

struct WideProblem {
  GemmProblem gemm;
  CUtensorMap y;
  ProductScales scales;  ///< Only in FP8.
  const uint32_t* bias_pairs;
  int cols;
  int term_steps;
};

/// In FP8 a gradient's weight comes transposed, but not its term.
template <DType Format, bool IsGradient>
struct AdaptedForm
    : GemmForm<IsGradient && Format == DType::kBF16 ? Inner::kDownColumns : Inner::kAlongRows,
               Format> {
  static constexpr bool kTakesTerm = true;
  static constexpr Inner kLayoutTerm = IsGradient ? Inner::kDownColumns : Inner::kAlongRows;
};

template <class Form>
class WideConsumer {
 public:
  __device__ WideConsumer(const WideProblem& p, WideShared& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  __device__ void run() {
    Sums sums{};
    for (int i = 0; p_.gemm.has_tile(i); ++i) {
      multiply_product(sums);
      if constexpr (Form::kFormatA != DType::kBF16) undo_scales(sums);
      add_term(sums);
      store_rest();
      wait_matmuls<0>();
      release_previous();
      pin(sums);
      keep(sums, p_.gemm.origin(GemmProblem::pair(i), WideShared::kCols));
    }
    store_rest();
    wait_stores_written();
  }

 private:
  using Sums = float[WideShared::kCols / 2];

  template <Inner LayoutB, DType Format>
  __device__ void multiply_step(Sums& sums, int step, bool add) const {
    const uint32_t slot = turn_ % kGemmStages;
    matmul<LayoutB, Format>(
        sums, operand<Inner::kAlongRows>(shared_.a[slot].address(warp_ / 4 * 64), step),
        operand<LayoutB>(shared_.b[slot].address(), step), add);
  }

  __device__ void release_previous() const {
    if (lane_index() < 2) shared_.ring.empty(turn_ - 1).arrive_in_block(lane_index());
  }

  /// Leaves the last stage in flight.
  __device__ void multiply_product(Sums& sums) {
    for (int stage = 0; stage < p_.gemm.product.depth; ++stage, ++turn_) {
      shared_.ring.wait_full(turn_);
      begin_matmuls();
#pragma unroll
      for (int step = 0; step < Slab::kSteps; ++step)
        multiply_step<Form::kLayoutB, Form::kFormatA>(sums, step, stage > 0 || step > 0);
      commit_matmuls();
      wait_matmuls<1>();
      if (stage > 0) release_previous();
      if (stored_ < WideShared::kChunks) store_next();
    }
  }

  __device__ void undo_scales(Sums& sums) const {
    const float inverse = p_.scales.inverse();
    wait_matmuls<0>();
    pin(sums);
#pragma unroll
    for (float& sum : sums) sum *= inverse;
    pin(sums);
  }

  /// Takes only the steps that the rank needs, and leaves the last stage in flight.
  __device__ void add_term(Sums& sums) {
    for (int first = 0; first < p_.term_steps; first += Slab::kSteps, ++turn_) {
      shared_.ring.wait_full(turn_);
#pragma unroll 1
      for (int step = 0; step < min(p_.term_steps - first, Slab::kSteps); ++step) {
        begin_matmuls();
        multiply_step<Form::kLayoutTerm, DType::kBF16>(sums, step, true);
        commit_matmuls();
        wait_matmuls<1>();
        if (step == 0) release_previous();
      }
    }
  }

  __device__ void keep(const Sums& sums, Coordinates origin) {
    place_ = {origin.col, origin.row + warp_ * kWarpRows};
    stored_ = 0;
#pragma unroll
    for (int chunk = 0; chunk < WideShared::kChunks; ++chunk) {
      const float* values = sums + chunk * 2 * Slab::kPairs;
      results_[chunk] = p_.bias_pairs == nullptr
                            ? Slab::of(values)
                            : ChunkBias(p_.bias_pairs, origin.col + chunk * kTileCols, p_.cols)
                                  .added_to(values, 1);
    }
  }

  __device__ void store_next() {
#pragma unroll
    for (int chunk = 0; chunk < WideShared::kChunks; ++chunk) {
      if (chunk == stored_)
        write_slab<1>(results_[chunk], p_.y, {place_.col + chunk * kTileCols, place_.row},
                      shared_.outgoing[warp_][chunk % 2].address());
    }
    ++stored_;
  }

  __device__ void store_rest() {
#pragma unroll 1
    while (stored_ < WideShared::kChunks) store_next();
  }

  const WideProblem& p_;
  WideShared& shared_;
  int warp_;
  uint32_t turn_ = 0;
  Slab results_[WideShared::kChunks]{};  ///< The warp's rows of the last tile, from `place_` on.
  Coordinates place_{};
  int stored_ = WideShared::kChunks;
};

template <class Form>
__global__ void __cluster_dims__(2) __launch_bounds__(3 * kWarpgroup, 1)
    adapted_kernel(const __grid_constant__ WideProblem p) {
  auto& shared = shared_layout<WideShared>();
  if (threadIdx.x == 0) shared.ring.init(1, 2 * kConsumerWarps);
  sync_cluster_after_init();
  await_previous_kernel();
  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    shrink_registers<24>();
    if (threadIdx.x == kConsumerWarps * kWarp) copy_operands<Form>(p.gemm, shared);
  } else {
    grow_registers<240>();
    WideConsumer<Form>(p, shared, warp).run();
  }
}

/// Whether the tiles fill the card well enough. What they leave idle may cost as much time as
/// cuBLASLt's way loses: its own idle share, a launch, and the term's trip to memory and back.
bool repays(const Launch& launch, const Tensor& a, const Tensor& y) {
  constexpr double kFlopsPerByte = 220;
  constexpr double kFlopsOfALaunch = 3e9;
  constexpr double kLibraryExcess = 1.04;
  constexpr int64_t kPairSize = int64_t{2} * kGemmRows * WideShared::kCols;
  const int64_t pairs = gemm_tile_rows(y.rows()) / 2 * ceil_div(y.cols(), WideShared::kCols);
  const int64_t covered = round_up(pairs, launch.multiprocessors() / 2) * kPairSize;
  return matmul_flops(covered, a.cols()) <= kLibraryExcess * matmul_flops(y.size(), a.cols()) +
                                                kFlopsOfALaunch +
                                                2 * kFlopsPerByte * static_cast<double>(y.bytes());
}

template <class Form, class TypedOp>
bool run(const Launch& launch, const TypedOp& op, const Tensor& a, const Tensor& b,
         ProductScales scales = {}) {
  if (!op.term || !gemm_can_take(launch, a, b, op.term.left, op.term.right, op.bias, op.y) ||
      !repays(launch, a, op.y))
    return false;
  const WideProblem p{gemm_problem<Form>(a, b, op.term.left, op.term.right, WideShared::kCols),
                      tensor_map(op.y, kWarpRows),
                      scales,
                      static_cast<const uint32_t*>(op.bias.data()),
                      static_cast<int>(op.y.cols()),
                      static_cast<int>(ceil_div(op.term.left.cols(), kInnerStep))};
  launch(adapted_kernel<Form>, gemm_grid(launch, p.gemm, sizeof(WideShared)), p);
  return true;
}

bool in_bf16(Launch& launch, const AdaptedMatmul& op) {
  return op.is_gradient ? run<AdaptedForm<DType::kBF16, true>>(launch, op, op.x, op.weight)
                        : run<AdaptedForm<DType::kBF16, false>>(launch, op, op.x, op.weight);
}

bool in_fp8(Launch& launch, const Fp8AdaptedMatmul& op) {
  const Fp8Product& product = op.product;
  if (!fp8_gemm_can_take(launch, product) ||
      product.a.dtype() != (op.is_gradient ? DType::kE5M2 : DType::kE4M3))
    return false;
  const Tensor a = in_pairs(product.a);
  const Tensor b = in_pairs(product.b);
  const ProductScales scales = ProductScales::of(product);
  return op.is_gradient ? run<AdaptedForm<DType::kE5M2, true>>(launch, op, a, b, scales)
                        : run<AdaptedForm<DType::kE4M3, false>>(launch, op, a, b, scales);
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kHopper,
                 {variant("hopper", in_bf16, {"left", "right", "bias", "is_gradient"}),
                  variant("hopper", in_fp8, {"left", "right", "bias", "is_gradient"})});
});

}  // namespace
}  // namespace kiln::cuda::hopper
