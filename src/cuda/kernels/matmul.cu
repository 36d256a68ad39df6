#include "cuda/kernels/matmul.cuh"

#include "cuda/kernels/bias_grad.cuh"
#include "cuda/kernels/tile.cuh"
#include "ops/gelu.h"

namespace kiln::cuda {
namespace {

template <class TypedOp>
bool with_cublaslt(Launch& launch, const TypedOp& op) {
  return launch.gpu().blas().multiply(launch.call(), gemm_of(op));
}

// The GELU in cuBLASLt's epilogues is an approximation, too coarse for true fp32.
bool gelu_with_cublaslt(Launch& launch, const MatmulGelu& op) {
  if (op.x.dtype() == DType::kF32) return false;
  return launch.gpu().blas().multiply(
      launch.call(), gemm_of(Matmul{op.x, op.weight, op.bias, op.y}), {Epilogue::kGelu, op.pre});
}

bool gelu_backward_with_cublaslt(Launch& launch, const MatmulGeluBackward& op) {
  if (op.dy.dtype() == DType::kF32) return false;
  const Gemm gemm = gemm_of(MatmulInputGrad{op.dy, op.weight, op.dpre});
  if (!launch.gpu().blas().multiply(launch.call(), gemm, {Epilogue::kGeluBackward, op.pre})) {
    return false;
  }
  sum_columns(launch, {op.dpre, op.dbias, op.accumulate});
  return true;
}

/// What becomes of a sum before it is stored.
template <class T>
struct Finish {
  float factor, addend_factor;
  const T* addend;  ///< Null if the addend is the output, which `out` then accumulates.
  const T* bias;
  GradRef out;
};

template <class T, bool TransposeA, bool TransposeB>
__global__ void __launch_bounds__(kTileThreads)
    tiled_kernel(Matrix<const T> a, Matrix<const T> b, Finish<T> finish) {
  __shared__ Tile a_tile;
  __shared__ Tile b_tile;
  const int64_t m = TransposeA ? a.cols : a.rows;
  const int64_t n = TransposeB ? b.rows : b.cols;
  const int64_t tiles = ceil_div(m, kTile) * ceil_div(n, kTile);
  const int64_t batch = blockIdx.x / tiles;
  const int64_t row = blockIdx.x % tiles / ceil_div(n, kTile) * kTile;
  const int64_t col = blockIdx.x % ceil_div(n, kTile) * kTile;
  a.data += batch * a.rows * a.cols;
  b.data += batch * b.rows * b.cols;
  Fragment sum;
  for (int64_t k = 0; k < (TransposeA ? a.rows : a.cols); k += kTile) {
    a_tile.load(a, TransposeA ? k : row, TransposeA ? row : k);
    b_tile.load(b, TransposeB ? col : k, TransposeB ? k : col);
    multiply_add<TransposeA, TransposeB>(sum, a_tile, b_tile);
  }
  Fragment::for_each([&](int i, int j) {
    const int64_t r = row + Fragment::row(i);
    const int64_t c = col + Fragment::col(j);
    if (r >= m || c >= n) return;
    const int64_t at = (batch * m + r) * n + c;
    float value = finish.factor * sum.at[i][j];
    if (finish.bias != nullptr) value += static_cast<float>(finish.bias[c]);
    if (finish.addend != nullptr)
      value += finish.addend_factor * static_cast<float>(finish.addend[at]);
    finish.out.put(at, value);
  });
}

/// For the sizes and alignments that cuBLASLt has no algorithm for. At most one factor is
/// transposed.
void multiply_in_tiles(Launch& launch, const Gemm& gemm) {
  dispatch(gemm.a.dtype(), [&]<class T>(T) {
    const auto matrix = [&](const Tensor& t) {
      return Matrix<const T>{t.as<T>(), t.cols(), t.rows() / gemm.batches, t.cols()};
    };
    auto* kernel = tiled_kernel<T, false, false>;
    if (gemm.a_transposed) kernel = tiled_kernel<T, true, false>;
    if (gemm.b_transposed) kernel = tiled_kernel<T, false, true>;
    const bool in_place = gemm.addend.data() == gemm.out.data();
    launch(kernel,
           {gemm.batches * ceil_div(gemm.m(), kTile) * ceil_div(gemm.n(), kTile), kTileThreads},
           matrix(gemm.a), matrix(gemm.b),
           {gemm.factor, gemm.addend_factor, in_place ? nullptr : gemm.addend.as<T>(),
            gemm.bias.as<T>(), GradRef::of(gemm.out, in_place)});
  });
}

template <class TypedOp>
bool tiled(Launch& launch, const TypedOp& op) {
  multiply_in_tiles(launch, gemm_of(op));
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kLibrary,
                 {variant("cublaslt", with_cublaslt<Matmul>, {"bias", "accumulate"}),
                  variant("cublaslt", with_cublaslt<Fp8Matmul>, {"bias", "accumulate"}),
                  variant("cublaslt", with_cublaslt<MatmulInputGrad>, {"accumulate"}),
                  variant("cublaslt", with_cublaslt<MatmulWeightGrad>, {"accumulate"}),
                  variant("cublaslt", gelu_with_cublaslt),
                  variant("cublaslt", gelu_backward_with_cublaslt, {"no dbias", "accumulate"}),
                  variant("tiled", tiled<Matmul>, {"bias", "accumulate"}, Use::kLastResort),
                  variant("tiled", tiled<MatmulInputGrad>, {"accumulate"}, Use::kLastResort),
                  variant("tiled", tiled<MatmulWeightGrad>, {"accumulate"}, Use::kLastResort)});
});

}  // namespace

void multiply(Launch& launch, const Gemm& gemm, const Tensor& workspace) {
  if (!launch.gpu().blas().multiply(launch.call(), gemm, {}, workspace))
    multiply_in_tiles(launch, gemm);
}

}  // namespace kiln::cuda
