// Flash attention in plain fp32 arithmetic, for any dtype, length and head size. A block owns one
// tile of the result, so nothing needs atomics. A head wider than a tile gets a block for each tile
// of its width, and each of them computes the scores.

#include "cuda/kernels/attention_mma.cuh"
#include "cuda/kernels/bias_grad.cuh"
#include "cuda/kernels/reduce.cuh"
#include "cuda/kernels/tile.cuh"
#include "ops/attention.h"

namespace kiln::cuda {
namespace {

struct Sizes {
  AttentionShape shape;
  int64_t batch, seq;
  const int32_t* starts;
  float scale;

  template <class TypedOp>
  static Sizes of(const TypedOp& op) {
    return {op.shape, op.qkv.shape()[0], op.qkv.shape()[1],
            op.sequence_starts.template as<int32_t>(),
            1 / std::sqrt(static_cast<float>(op.shape.head_size))};
  }
  /// A block for each tile of so many heads.
  [[nodiscard]] Grid grid(int64_t heads) const {
    return {batch * heads * ceil_div(seq, kTile) * ceil_div(shape.head_size, kTile), kTileThreads};
  }
};

/// The tile that this block owns.
struct Place {
  /// A block that works on `together` query heads starts at the first of them.
  __device__ explicit Place(const Sizes& sizes, int64_t together = 1) : s(sizes) {
    const int64_t across = ceil_div(s.shape.head_size, kTile);
    const int64_t down = ceil_div(s.seq, kTile);
    const int64_t index = blockIdx.x / across / down * together;
    col = blockIdx.x % across * kTile;
    row = blockIdx.x / across % down * kTile;
    batch = index / s.shape.heads;
    head = index % s.shape.heads;
  }

  // This head's (T, head size) parts of qkv or its gradient, and of y or its gradient.
  template <class T>
  __device__ Matrix<T> queries(T* qkv) const {
    return part(qkv, s.shape.qkv_width(), s.shape.query_column(head));
  }
  template <class T>
  __device__ Matrix<T> keys(T* qkv) const {
    return part(qkv, s.shape.qkv_width(), s.shape.key_column(head));
  }
  template <class T>
  __device__ Matrix<T> values(T* qkv) const {
    return part(qkv, s.shape.qkv_width(), s.shape.value_column(head));
  }
  template <class T>
  __device__ Matrix<T> output(T* y) const {
    return part(y, s.shape.query_width(), s.shape.query_column(head));
  }
  template <class T>
  __device__ Matrix<T> part(T* tensor, int64_t stride, int64_t column) const {
    return {tensor + batch * s.seq * stride + column, stride, s.seq, s.shape.head_size};
  }

  [[nodiscard]] __device__ int64_t query_index(int64_t t) const {
    return (batch * s.shape.heads + head) * s.seq + t;
  }
  /// A query past the end of the row counts as the last one.
  [[nodiscard]] __device__ int64_t first_key(int64_t t) const {
    t = min(t, s.seq - 1);
    return s.shape.first_key(t, s.starts != nullptr ? s.starts[batch * s.seq + t] : 0);
  }
  /// Where the first tile of keys starts that this tile of queries sees.
  [[nodiscard]] __device__ int64_t first_key_tile() const { return first_key(row) / kTile * kTile; }

  Sizes s;
  int64_t batch, head, row, col;
};

struct Tiles {
  Tile a, b;

  /// The dot products of 64 rows of x with 64 rows of y.
  template <class T>
  __device__ Fragment dots(const Matrix<T>& x, int64_t x_row, const Matrix<T>& y, int64_t y_row) {
    Fragment sum;
    for (int64_t col = 0; col < x.cols; col += kTile) {
      a.load(x, x_row, col);
      b.load(y, y_row, col);
      multiply_add<false, true>(sum, a, b);
    }
    return sum;
  }

  /// sum += weights (or their transpose) · a tile of x.
  template <bool Transpose, class T>
  __device__ void mix(Fragment& sum, const Fragment& weights, const Matrix<T>& x, int64_t row,
                      int64_t col) {
    a.load(weights);
    b.load(x, row, col);
    multiply_add<Transpose, false>(sum, a, b);
  }
};

template <class T>
__global__ void __launch_bounds__(kTileThreads)
    forward_kernel(unsigned /*node*/, DropoutMask mask, Sizes s, const T* qkv, T* y, float* lse) {
  __shared__ Tiles tiles;
  const Place at(s);
  Fragment out;
  float largest[kPerThread] = {Max::kNeutral, Max::kNeutral, Max::kNeutral, Max::kNeutral};
  float total[kPerThread]{};
  for (int64_t first_key = at.first_key_tile(); first_key <= at.row; first_key += kTile) {
    Fragment p = tiles.dots(at.queries(qkv), at.row, at.keys(qkv), first_key);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int64_t t = at.row + Fragment::row(i);
      const int64_t earliest = at.first_key(t);
      const float before = largest[i];
#pragma unroll
      for (int j = 0; j < kPerThread; ++j) {
        const int64_t key = first_key + Fragment::col(j);
        p.at[i][j] = key >= earliest && key <= t ? p.at[i][j] * s.scale : -INFINITY;
        largest[i] = fmaxf(largest[i], p.at[i][j]);
      }
      largest[i] = warp_reduce<Max, kTileSide>(largest[i]);
      const float rescale = expf(before - largest[i]);
      total[i] *= rescale;
#pragma unroll
      for (int j = 0; j < kPerThread; ++j) {
        const float weight = expf(p.at[i][j] - largest[i]);
        total[i] += weight;
        p.at[i][j] = weight * mask.factor(at.query_index(t) * s.seq + first_key + Fragment::col(j));
        out.at[i][j] *= rescale;
      }
    }
    tiles.mix<false>(out, p, at.values(qkv), first_key, at.col);
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    total[i] = warp_reduce<Add, kTileSide>(total[i]);
    const int64_t t = at.row + Fragment::row(i);
    if (lse != nullptr && t < s.seq && at.col + Fragment::col(0) == 0) {
      lse[at.query_index(t)] = largest[i] + logf(total[i]);
    }
  }
  Fragment::for_each([&](int i, int j) { out.at[i][j] /= total[i]; });
  out.store(at.output(y), at.row, at.col);
}

template <class T>
struct Backward {
  const T *dy, *qkv, *y;
  const float* lse;
  float* deltas;  ///< Σ dy · y for each query, laid out like lse.
  T* dqkv;
};

/// A warp for each query.
template <class T>
__global__ void deltas_kernel(Sizes s, Backward<T> b) {
  const int64_t query = thread_index() / kWarp;
  const int64_t heads = s.shape.heads;
  const int64_t size = s.shape.head_size;
  if (query >= s.batch * heads * s.seq) return;
  const int64_t head = query / s.seq;
  const int64_t at = ((head / heads * s.seq + query % s.seq) * heads + head % heads) * size;
  float sum = 0;
  for (int64_t i = threadIdx.x % kWarp; i < size; i += kWarp) {
    sum += static_cast<float>(b.dy[at + i]) * static_cast<float>(b.y[at + i]);
  }
  sum = warp_reduce<Add>(sum);
  if (threadIdx.x % kWarp == 0) b.deltas[query] = sum;
}

struct ScoreGradients {
  Fragment p;   ///< The probabilities, after dropout.
  Fragment ds;  ///< The gradient of q · k.
};

template <class T>
__device__ ScoreGradients score_gradients(Tiles& tiles, const Place& at, const Backward<T>& b,
                                          const DropoutMask& mask, int64_t first_query,
                                          int64_t first_key) {
  ScoreGradients g{tiles.dots(at.queries(b.qkv), first_query, at.keys(b.qkv), first_key),
                   tiles.dots(at.output(b.dy), first_query, at.values(b.qkv), first_key)};
  Fragment::for_each([&](int i, int j) {
    const int64_t t = first_query + Fragment::row(i);
    const int64_t key = first_key + Fragment::col(j);
    if (key > t || t >= at.s.seq || key < at.first_key(t)) {
      g.p.at[i][j] = g.ds.at[i][j] = 0;
      return;
    }
    const int64_t query = at.query_index(t);
    const float p = expf(g.p.at[i][j] * at.s.scale - b.lse[query]);
    const float kept = mask.factor(query * at.s.seq + key);
    g.p.at[i][j] = p * kept;
    g.ds.at[i][j] = p * (g.ds.at[i][j] * kept - b.deltas[query]) * at.s.scale;
  });
  return g;
}

template <class T>
__global__ void __launch_bounds__(kTileThreads)
    queries_kernel(unsigned /*node*/, DropoutMask mask, Sizes s, Backward<T> b) {
  __shared__ Tiles tiles;
  const Place at(s);
  Fragment dq;
  for (int64_t first_key = at.first_key_tile(); first_key <= at.row; first_key += kTile) {
    const ScoreGradients g = score_gradients(tiles, at, b, mask, at.row, first_key);
    tiles.mix<false>(dq, g.ds, at.keys(b.qkv), first_key, at.col);
  }
  dq.store(at.queries(b.dqkv), at.row, at.col);
}

template <class T>
__global__ void __launch_bounds__(kTileThreads)
    keys_kernel(unsigned /*node*/, DropoutMask mask, Sizes s, Backward<T> b) {
  __shared__ Tiles tiles;
  Place at(s, s.shape.group());
  Fragment dk;
  Fragment dv;
  for (int64_t member = 0; member < s.shape.group(); ++member) {
    if (member > 0) ++at.head;
    for (int64_t first_query = at.row;
         first_query < s.seq && at.first_key(first_query) < at.row + kTile; first_query += kTile) {
      const ScoreGradients g = score_gradients(tiles, at, b, mask, first_query, at.row);
      tiles.mix<true>(dk, g.ds, at.queries(b.qkv), first_query, at.col);
      tiles.mix<true>(dv, g.p, at.output(b.dy), first_query, at.col);
    }
  }
  dk.store(at.keys(b.dqkv), at.row, at.col);
  dv.store(at.values(b.dqkv), at.row, at.col);
}

bool forward(Launch& launch, const Attention& op) {
  const Sizes s = Sizes::of(op);
  dispatch(op.qkv.dtype(), [&]<class T>(T) {
    launch.masked(forward_kernel<T>, s.grid(op.shape.heads), op.dropout, s, op.qkv.as<T>(),
                  op.y.as<T>(), op.lse.as<float>());
  });
  return true;
}

bool backward(Launch& launch, const AttentionBackward& op) {
  const Sizes s = Sizes::of(op);
  dispatch(op.qkv.dtype(), [&]<class T>(T) {
    const Backward<T> b{op.dy.as<T>(),
                        op.qkv.as<T>(),
                        op.y.as<T>(),
                        op.lse.as<float>(),
                        launch.scratch<float>(op.lse.size()),
                        op.dqkv.as<T>()};
    launch(deltas_kernel<T>, {ceil_div(op.lse.size() * kWarp, kTileThreads), kTileThreads}, s, b);
    launch.masked(queries_kernel<T>, s.grid(op.shape.heads), op.dropout, s, b);
    launch.masked(keys_kernel<T>, s.grid(op.shape.kv_heads), op.dropout, s, b);
  });
  sum_columns(launch, {op.dqkv, op.dbias, op.accumulate});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("mma", mma_attention,
               {"heads", "kv_heads", "head_size", "window", "sequence_starts", "no lse"}),
       variant("mma", mma_attention_backward,
               {"heads", "kv_heads", "head_size", "window", "sequence_starts", "no dbias",
                "accumulate"}),
       variant("tiled", forward,
               {"heads", "kv_heads", "head_size", "window", "sequence_starts", "dropout", "no lse"},
               Use::kLastResort),
       variant("tiled", backward,
               {"heads", "kv_heads", "head_size", "window", "sequence_starts", "dropout",
                "no dbias", "accumulate"},
               Use::kLastResort)});
});

}  // namespace
}  // namespace kiln::cuda
