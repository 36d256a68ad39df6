#include "cuda/kernels/bias_grad.cuh"
#include "cuda/kernels/qk_norm_across_heads.cuh"
#include "cuda/kernels/reduce.cuh"

namespace kiln::cuda {
namespace {

/// The queries, the keys or the values of one token, which a block of threads works on.
struct Stretch {
  __device__ Stretch(const AttentionShape& shape, const float* q_weight, const float* k_weight,
                     float* all_rstd) {
    const int64_t token = blockIdx.x / 3;
    const int64_t part = blockIdx.x % 3;
    first = token * shape.qkv_width() +
            (part == 0 ? 0 : shape.query_width() + (part - 1) * shape.kv_width());
    size = static_cast<int>(part == 0 ? shape.query_width() : shape.kv_width());
    weight = part == 0 ? q_weight : k_weight;
    rstd = part < 2 ? all_rstd + 2 * token + part : nullptr;
  }

  template <int W, class Body>
  __device__ void for_packs(const Body& body) const {
    for (auto c = static_cast<int>(threadIdx.x * W); c < size;
         c += static_cast<int>(blockDim.x * W))
      body(c);
  }

  int64_t first;
  int size;
  const float* weight;
  float* rstd;  ///< Null for the values, which are only copied.
};

template <class T>
struct Inputs {
  template <class TypedOp>
  explicit Inputs(const TypedOp& op)
      : x(op.qkv.template as<T>()),
        q_weight(op.q_weight.template as<float>()),
        k_weight(op.k_weight.template as<float>()),
        rstd(op.rstd.template as<float>()),
        tokens(op.qkv.rows()),
        shape(op.shape) {}

  const T* x;
  const float *q_weight, *k_weight;
  float* rstd;
  int64_t tokens;
  AttentionShape shape;
};

template <class T, int W>
__global__ void __launch_bounds__(1024) normalise_kernel(Inputs<T> p, T* y, float epsilon) {
  using P = Pack<T, W>;
  const Stretch own(p.shape, p.q_weight, p.k_weight, p.rstd);
  if (own.rstd == nullptr) {
    own.for_packs<W>([&](int c) { P::load(p.x + own.first + c).store(y + own.first + c); });
    return;
  }
  float squares = 0;
  own.for_packs<W>([&](int c) {
    const P x = P::load(p.x + own.first + c);
#pragma unroll
    for (int i = 0; i < W; ++i) squares += x[i] * x[i];
  });
  const float rstd = rsqrtf(block_reduce<Add>(squares) / static_cast<float>(own.size) + epsilon);
  own.for_packs<W>([&](int c) {
    Floats<W> x = P::load(p.x + own.first + c).floats();
    const auto weight = Pack<float, W>::load(own.weight + c);
#pragma unroll
    for (int i = 0; i < W; ++i) x[i] *= rstd * weight[i];
    P::of(x).store(y + own.first + c);
  });
  if (threadIdx.x == 0) *own.rstd = rstd;
}

/// With g = dy · weight: dx = rstd · (g − x · rstd² · mean(g · x)).
template <class T, int W>
__global__ void __launch_bounds__(1024) input_grad_kernel(Inputs<T> p, const T* dy, T* dx) {
  using P = Pack<T, W>;
  const Stretch own(p.shape, p.q_weight, p.k_weight, p.rstd);
  if (own.rstd == nullptr) {
    own.for_packs<W>([&](int c) { P::load(dy + own.first + c).store(dx + own.first + c); });
    return;
  }
  float gx = 0;
  own.for_packs<W>([&](int c) {
    const P x = P::load(p.x + own.first + c);
    const P d = P::load(dy + own.first + c);
    const auto weight = Pack<float, W>::load(own.weight + c);
#pragma unroll
    for (int i = 0; i < W; ++i) gx += d[i] * weight[i] * x[i];
  });
  const float rstd = *own.rstd;
  const float slope = rstd * rstd * block_reduce<Add>(gx) / static_cast<float>(own.size);
  own.for_packs<W>([&](int c) {
    const P x = P::load(p.x + own.first + c);
    Floats<W> d = P::load(dy + own.first + c).floats();
    const auto weight = Pack<float, W>::load(own.weight + c);
#pragma unroll
    for (int i = 0; i < W; ++i) d[i] = rstd * (d[i] * weight[i] - x[i] * slope);
    P::of(d).store(dx + own.first + c);
  });
}

/// Sums dy · x · rstd for the queries (`part` 0) or the keys (1). A thread has one pack of one
/// partial row, which takes every `sums.count`-th token.
template <class T, int W>
__global__ void __launch_bounds__(1024)
    weight_grad_kernel(Inputs<T> p, const T* dy, int part, PartialSums sums) {
  const int64_t row = thread_index() / (sums.cols / W);
  const int64_t c = thread_index() % (sums.cols / W) * W;
  if (row >= sums.count) return;
  Floats<W> sum{};
  for (int64_t token = row; token < p.tokens; token += sums.count) {
    const int64_t at = token * p.shape.qkv_width() + part * p.shape.query_width() + c;
    const auto x = Pack<T, W>::load(p.x + at);
    const auto d = Pack<T, W>::load(dy + at);
    const float rstd = p.rstd[2 * token + part];
#pragma unroll
    for (int i = 0; i < W; ++i) sum[i] += d[i] * x[i] * rstd;
  }
  Pack<float, W>::of(sum).store(sums.row(row) + c);
}

template <class TypedOp, class... Tensors>
bool is_packed(const TypedOp& op, const Tensors&... others) {
  return op.shape.kv_width() * size_of(op.qkv.dtype()) % 16 == 0 &&
         all_aligned(op.qkv, op.q_weight, op.k_weight, others...);
}

}  // namespace

bool qk_norm_across_heads(Launch& launch, const QkNorm& op) {
  if (!op.spans_heads) return false;
  const Grid grid{3 * op.qkv.rows(), launch.block_size(256)};
  dispatch_width(op.qkv.dtype(), is_packed(op, op.y), [&]<class T, int W>(T, Constant<W>) {
    launch(normalise_kernel<T, W>, grid, Inputs<T>(op), op.y.as<T>(), op.epsilon);
  });
  return true;
}

bool qk_norm_across_heads_backward(Launch& launch, const QkNormBackward& op) {
  constexpr int64_t kMostPartialRows = 256;
  if (!op.spans_heads) return false;
  const Grid grid{3 * op.qkv.rows(), launch.block_size(256)};
  dispatch_width(
      op.qkv.dtype(), is_packed(op, op.dy, op.dqkv), [&]<class T, int W>(T, Constant<W>) {
        launch(input_grad_kernel<T, W>, grid, Inputs<T>(op), op.dy.as<T>(), op.dqkv.as<T>());
        for (const int part : {0, 1}) {
          const Tensor& dweight = part == 0 ? op.dq_weight : op.dk_weight;
          if (!dweight) continue;
          const PartialSums sums =
              make_partial_sums(launch, std::min(op.qkv.rows(), kMostPartialRows), dweight.size(),
                                {dweight}, op.accumulate);
          launch(weight_grad_kernel<T, W>,
                 {ceil_div(sums.count * sums.cols / W, grid.threads), grid.threads}, Inputs<T>(op),
                 op.dy.as<T>(), part, sums);
          finish_column_sums(launch, sums);
        }
      });
  return true;
}

}  // namespace kiln::cuda
