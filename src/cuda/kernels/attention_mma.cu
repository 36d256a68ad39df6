// Flash attention by `mma.sync`. A block owns 64 queries, or 64 keys, so nothing needs atomics. It
// visits only the tiles that its own can see, so short sequences in a packed row cost little.

#include "cuda/kernels/attention_mma.cuh"

#include "cuda/kernels/bias_grad.cuh"
#include "cuda/kernels/warp_mma.cuh"
#include "cuda/kernels/wide_attention.cuh"

namespace kiln::cuda {
namespace {

using Scores = Strip<kMmaTile>;

struct Problem {
  AttentionShape shape;
  int seq;
  const int32_t* starts;
  float scale;
  const bf16* qkv;
  bf16* y;
  float* lse;
  // Only the backward pass has these.
  const bf16* dy = nullptr;
  float* deltas = nullptr;  ///< Σ dy · y for each query, laid out like lse.
  bf16* dqkv = nullptr;

  template <class TypedOp>
  static Problem of(const TypedOp& op) {
    return {op.shape,
            static_cast<int>(op.qkv.shape()[1]),
            op.sequence_starts.template as<int32_t>(),
            1 / std::sqrt(static_cast<float>(op.shape.head_size)),
            op.qkv.template as<bf16>(),
            op.y.template as<bf16>(),
            op.lse.template as<float>()};
  }
};

/// The tile that this block owns: 64 tokens of one row, for `together` query heads.
struct OwnTile {
  __device__ OwnTile(const Problem& problem, int together, bool last_first) : p(problem) {
    const int tiles = (p.seq + kMmaTile - 1) / kMmaTile;
    const int tile = static_cast<int>(blockIdx.x % tiles);
    const int64_t index = int64_t{blockIdx.x / tiles} * together;
    first = (last_first ? tiles - 1 - tile : tile) * kMmaTile;
    batch = index / p.shape.heads;
    head = index % p.shape.heads;
  }

  // Where the row's part starts in qkv or its gradient, and in y or its gradient.
  [[nodiscard]] __device__ int64_t queries() const {
    return row_start() + p.shape.query_column(head);
  }
  [[nodiscard]] __device__ int64_t keys() const { return row_start() + p.shape.key_column(head); }
  [[nodiscard]] __device__ int64_t values() const {
    return row_start() + p.shape.value_column(head);
  }
  [[nodiscard]] __device__ int64_t output() const {
    return batch * p.seq * p.shape.query_width() + p.shape.query_column(head);
  }
  [[nodiscard]] __device__ int64_t row_start() const { return batch * p.seq * p.shape.qkv_width(); }

  // In these two, a query past the end of the row counts as the last one.
  [[nodiscard]] __device__ int64_t query_index(int t) const {
    return (batch * p.shape.heads + head) * p.seq + min(t, p.seq - 1);
  }
  [[nodiscard]] __device__ int first_key(int t) const {
    t = min(t, p.seq - 1);
    return static_cast<int>(
        p.shape.first_key(t, p.starts != nullptr ? p.starts[batch * p.seq + t] : 0));
  }

  template <int Size>
  __device__ void fetch_keys(MmaTile<Size>& k, MmaTile<Size>& v, int from) const {
    k.fetch(p.qkv + keys(), p.shape.qkv_width(), from, p.seq);
    v.fetch(p.qkv + values(), p.shape.qkv_width(), from, p.seq);
  }
  template <int Size>
  __device__ void fetch_queries(MmaTile<Size>& q, MmaTile<Size>& dy, int from) const {
    q.fetch(p.qkv + queries(), p.shape.qkv_width(), from, p.seq);
    dy.fetch(p.dy + output(), p.shape.query_width(), from, p.seq);
  }

  const Problem& p;
  int64_t batch, head;
  int first;
};

template <int Size>
__global__ void __launch_bounds__(kMmaThreads) forward_kernel(const __grid_constant__ Problem p) {
  auto* tiles = shared_memory<MmaTile<Size>>();
  auto& q = tiles[0];
  auto& k = tiles[1];
  auto& v = tiles[2];
  const OwnTile own(p, 1, true);
  const int t[2] = {own.first + Scores::row(0), own.first + Scores::row(1)};
  const int earliest[2] = {own.first_key(t[0]), own.first_key(t[1])};
  q.fetch(p.qkv + own.queries(), p.shape.qkv_width(), own.first, p.seq);
  Strip<Size> out;
  float largest[2] = {Max::kNeutral, Max::kNeutral};  // Scores are in units of ln 2.
  float total[2]{};
  for (int keys = own.first_key(own.first) / kMmaTile * kMmaTile; keys <= own.first;
       keys += kMmaTile) {
    own.fetch_keys(k, v, keys);
    await_tiles();
    Scores s;
    s.add_dots(q, k);
    float rescale[2] = {largest[0], largest[1]};
    s.for_each([&](float& score, int half, int col) {
      score = keys + col >= earliest[half] && keys + col <= t[half] ? score * (p.scale * kLog2E)
                                                                    : -INFINITY;
      largest[half] = fmaxf(largest[half], score);
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest[half] = warp_reduce<Max, 4>(largest[half]);
      rescale[half] = fast_exp2(rescale[half] - largest[half]);
      total[half] *= rescale[half];
    }
    s.for_each([&](float& score, int half, int) {
      total[half] += score = fast_exp2(score - largest[half]);
    });
    out.for_each([&](float& value, int half, int) { value *= rescale[half]; });
    out.add_mix(s, v);
    __syncthreads();
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    total[half] = warp_reduce<Add, 4>(total[half]);
    if (p.lse != nullptr && t[half] < p.seq && Scores::lane() % 4 == 0)
      p.lse[own.query_index(t[half])] = largest[half] / kLog2E + logf(total[half]);
    total[half] = 1 / total[half];
  }
  out.for_each([&](float& value, int half, int) { value *= total[half]; });
  out.store(p.y + own.output(), p.shape.query_width(), own.first, p.seq);
}

/// Σ dy · y for one query, which the four lanes of its row share.
template <int Size>
__device__ float delta_of(const OwnTile& own, int t) {
  const int64_t row = own.output() + min(t, own.p.seq - 1) * own.p.shape.query_width();
  float sum = 0;
#pragma unroll
  for (int col = 0; col < Size; col += 32) {
    const int64_t at = row + col + Scores::lane() % 4 * 8;
    const Bf16Pack dy = Bf16Pack::load(own.p.dy + at);
    const Bf16Pack y = Bf16Pack::load(own.p.y + at);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += dy[i] * y[i];
  }
  return warp_reduce<Add, 4>(sum);
}

/// It also leaves the deltas for `keys_kernel`.
template <int Size>
__global__ void __launch_bounds__(kMmaThreads) queries_kernel(const __grid_constant__ Problem p) {
  auto* tiles = shared_memory<MmaTile<Size>>();
  auto& q = tiles[0];
  auto& dy = tiles[1];
  auto& k = tiles[2];
  auto& v = tiles[3];
  const OwnTile own(p, 1, true);
  own.fetch_queries(q, dy, own.first);
  int t[2];
  int earliest[2];
  float lse[2];
  float delta[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    t[half] = own.first + Scores::row(half);
    earliest[half] = own.first_key(t[half]);
    lse[half] = p.lse[own.query_index(t[half])] * kLog2E;
    delta[half] = delta_of<Size>(own, t[half]);
    if (t[half] < p.seq && Scores::lane() % 4 == 0)
      p.deltas[own.query_index(t[half])] = delta[half];
  }
  Strip<Size> dq;
  for (int keys = own.first_key(own.first) / kMmaTile * kMmaTile; keys <= own.first;
       keys += kMmaTile) {
    own.fetch_keys(k, v, keys);
    await_tiles();
    Scores s;
    Scores ds;
    s.add_dots(q, k);
    ds.add_dots(dy, v);
    ds.for_each(s, [&](float& grad, float score, int half, int col) {
      const float weight = fast_exp2(score * (p.scale * kLog2E) - lse[half]);
      grad = keys + col >= earliest[half] && keys + col <= t[half]
                 ? weight * (grad - delta[half]) * p.scale
                 : 0;
    });
    dq.add_mix(ds, k);
    __syncthreads();
  }
  dq.store(p.dqkv + own.queries(), p.shape.qkv_width(), own.first, p.seq);
}

/// Here the rows of a strip are keys, and its columns queries.
template <int Size>
__global__ void __launch_bounds__(kMmaThreads) keys_kernel(const __grid_constant__ Problem p) {
  __shared__ float lse[kMmaTile];
  __shared__ float delta[kMmaTile];
  __shared__ int earliest[kMmaTile];
  auto* tiles = shared_memory<MmaTile<Size>>();
  auto& q = tiles[0];
  auto& dy = tiles[1];
  auto& k = tiles[2];
  auto& v = tiles[3];
  const auto group = static_cast<int>(p.shape.group());
  OwnTile own(p, group, false);
  own.fetch_keys(k, v, own.first);
  const int key[2] = {own.first + Scores::row(0), own.first + Scores::row(1)};
  Strip<Size> dk;
  Strip<Size> dv;
  for (int member = 0; member < group; ++member) {
    if (member > 0) ++own.head;
    for (int queries = own.first; queries < p.seq && own.first_key(queries) < own.first + kMmaTile;
         queries += kMmaTile) {
      own.fetch_queries(q, dy, queries);
      if (const int t = queries + static_cast<int>(threadIdx.x); threadIdx.x < kMmaTile) {
        lse[threadIdx.x] = p.lse[own.query_index(t)] * kLog2E;
        delta[threadIdx.x] = p.deltas[own.query_index(t)];
        earliest[threadIdx.x] = t < p.seq ? own.first_key(t) : INT32_MAX;
      }
      await_tiles();
      Scores s;
      s.add_dots(k, q);
      s.for_each([&](float& score, int half, int col) {
        const bool is_seen = key[half] >= earliest[col] && key[half] <= queries + col;
        score = is_seen ? fast_exp2(score * (p.scale * kLog2E) - lse[col]) : 0;
      });
      dv.add_mix(s, dy);
      Scores ds;
      ds.add_dots(v, dy);
      ds.for_each(s, [&](float& grad, float weight, int, int col) {
        grad = weight * (grad - delta[col]) * p.scale;
      });
      dk.add_mix(ds, q);
      __syncthreads();
    }
  }
  dk.store(p.dqkv + own.keys(), p.shape.qkv_width(), own.first, p.seq);
  dv.store(p.dqkv + own.values(), p.shape.qkv_width(), own.first, p.seq);
}

/// Calls `body` with the head size as a constant, if the kernels can take the op.
template <class TypedOp, class Body>
bool with_head_size(const TypedOp& op, const Body& body) {
  if (op.qkv.dtype() != DType::kBF16 || !all_aligned(op.qkv, op.y)) return false;
  if (op.shape.head_size == 64) body(Constant<64>{});
  if (op.shape.head_size == 128) body(Constant<128>{});
  return op.shape.head_size == 64 || op.shape.head_size == 128;
}

template <int Size>
Grid grid_for(const Tensor& qkv, int64_t heads, int64_t tiles) {
  return {qkv.shape()[0] * heads * ceil_div(qkv.shape()[1], kMmaTile), kMmaThreads,
          tiles * int64_t{sizeof(MmaTile<Size>)}};
}

}  // namespace

bool mma_attention(Launch& launch, const Attention& op) {
  return wide::forward<wide::SelfFed>(launch, op) ||
         with_head_size(op, [&]<int Size>(Constant<Size>) {
           launch(forward_kernel<Size>, grid_for<Size>(op.qkv, op.shape.heads, 3), Problem::of(op));
         });
}

bool mma_attention_backward(Launch& launch, const AttentionBackward& op) {
  if (wide::backward<wide::SelfFed>(launch, op)) return true;
  return all_aligned(op.dy, op.dqkv) && with_head_size(op, [&]<int Size>(Constant<Size>) {
           Problem p = Problem::of(op);
           p.dy = op.dy.as<bf16>();
           p.deltas = launch.scratch<float>(op.lse.size());
           p.dqkv = op.dqkv.as<bf16>();
           launch(queries_kernel<Size>, grid_for<Size>(op.qkv, op.shape.heads, 4), p);
           launch(keys_kernel<Size>, grid_for<Size>(op.qkv, op.shape.kv_heads, 4), p);
           sum_columns(launch, {op.dqkv, op.dbias, op.accumulate});
         });
}

}  // namespace kiln::cuda
