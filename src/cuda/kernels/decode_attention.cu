#include <bit>

#include "cuda/kernels/decode_attention.cuh"
#include "ops/decode.h"

namespace kiln::cuda {
namespace {

constexpr int kThreads = kAttendingThreads;

/// A block for each token. `width` is that of the cache, and `stride` that of qkv.
template <class T, int W>
__global__ void __launch_bounds__(1024)
    fill_kernel(T* cache, const T* qkv, int64_t qkv_tokens, int64_t seq, int64_t capacity,
                unsigned width, int64_t stride) {
  const int64_t token = blockIdx.x;
  const T* from = qkv + (token % qkv_tokens + 1) * stride - width;
  T* to = cache + (token / seq * capacity + token % seq) * width;
  for (unsigned c = threadIdx.x * W; c < width; c += blockDim.x * W)
    Pack<T, W>::load(from + c).store(to + c);
}

bool fill_packed(Launch& launch, const FillCache& op) {
  const int64_t seq = op.qkv.shape()[1];
  const Grid grid{op.cache.shape()[0] * seq, launch.block_size(256)};
  dispatch_width(op.qkv.dtype(), rows_are_packed(op.qkv) && rows_are_packed(op.cache),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(fill_kernel<T, W>, grid, op.cache.as<T>(), op.qkv.as<T>(), op.qkv.rows(),
                          seq, op.cache.shape()[1], static_cast<unsigned>(op.cache.cols()),
                          op.qkv.cols());
                 });
  return true;
}

/// Each block has one query head of one row. The blocks of a group all add the same key and value
/// to the cache, and none of them relies on another's.
template <class T>
struct Problem {
  explicit Problem(const DecodeAttention& op)
      : qkv(op.qkv.as<T>()),
        positions(op.positions.as<int32_t>()),
        cache(op.cache.as<T>()),
        y(op.y.as<T>()),
        heads(static_cast<int>(op.shape.heads)),
        group(static_cast<int>(op.shape.group())),
        size(static_cast<int>(op.shape.head_size)),
        kv_width(static_cast<int>(op.shape.kv_width())),
        window(op.shape.window > 0 ? static_cast<int>(op.shape.window) : INT32_MAX),
        capacity(static_cast<int>(op.cache.shape()[1])) {}

  [[nodiscard]] __device__ int64_t row() const { return blockIdx.x / heads; }
  [[nodiscard]] __device__ int kv_column() const {
    return static_cast<int>(blockIdx.x) % heads / group * size;
  }
  /// The keys before the window are left out, so positions count from its start.
  [[nodiscard]] __device__ CachedHead<T> head() const {
    const int position = __ldcg(positions + row());
    const int first = max(0, position - window + 1);
    return {cache + (row() * capacity + first) * 2 * kv_width + kv_column(), kv_width, size,
            position - first};
  }
  [[nodiscard]] __device__ Newest<T> newest() const {
    const T* queries = qkv + row() * (heads * size + 2 * kv_width);
    const T* key = queries + heads * size + kv_column();
    return {queries + blockIdx.x % heads * size, key, key + kv_width};
  }
  __device__ void store(int c, float value) const { y[int64_t{blockIdx.x} * size + c] = value; }

  const T* qkv;
  const int32_t* positions;
  T *cache, *y;
  int heads, group, size, kv_width, window, capacity;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) in_registers_kernel(Problem<T> p, int lanes) {
  release_next_kernel();
  const CachedHead<T> head = p.head();
  const float y = attend<T>(head, lanes, shared_memory<Mixture<kPackWidth<T>>>(), [&] {
    bring_head_to_l2(head);
    await_previous_kernel();
    return p.newest();
  });
  if (const auto c = static_cast<int>(threadIdx.x); c < p.size) p.store(c, y);
}

bool in_registers(Launch& launch, const DecodeAttention& op) {
  const int64_t bytes = op.shape.head_size * size_of(op.y.dtype());
  if (bytes % 16 != 0 || bytes / 16 > kWarp || !all_aligned(op.qkv, op.cache)) return false;
  const auto lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(bytes / 16)));
  dispatch(op.y.dtype(), [&]<class T>(T) {
    const int64_t shared_bytes = kAttendingWarps * lanes * int64_t{sizeof(Mixture<kPackWidth<T>>)};
    launch.prefer_shared_memory(in_registers_kernel<T>);
    launch(in_registers_kernel<T>,
           {op.y.rows() * op.shape.heads, kThreads, shared_bytes, Start::kEarly}, Problem<T>(op),
           lanes);
  });
  return true;
}

/// A thread for each key, and then for each column. Any size works.
template <class T>
__global__ void __launch_bounds__(kThreads)
    simple_kernel(Problem<T> p, float* scores, const float* sinks) {
  const CachedHead<T> head = p.head();
  const Newest<T> newest = p.newest();
  scores += int64_t{blockIdx.x} * p.capacity;
  const auto own = static_cast<int>(threadIdx.x);
  for (int c = own; c < p.size; c += kThreads) {
    head.key(head.position)[c] = newest.key[c];
    head.key(head.position)[head.channels + c] = newest.value[c];
  }
  __syncthreads();
  const float sink = sinks != nullptr ? sinks[blockIdx.x % p.heads] : Max::kNeutral;
  float largest = sink;
  for (int t = own; t <= head.position; t += kThreads) {
    float dot = 0;
    for (int c = 0; c < p.size; ++c)
      dot += static_cast<float>(newest.query[c]) * static_cast<float>(head.key(t)[c]);
    largest = fmaxf(largest, scores[t] = head.scale() * dot);
  }
  largest = block_reduce<Max>(largest);
  float weights = 0;
  for (int t = own; t <= head.position; t += kThreads)
    weights += scores[t] = expf(scores[t] - largest);
  weights = block_reduce<Add>(weights) + expf(sink - largest);
  for (int c = own; c < p.size; c += kThreads) {
    float sum = 0;
    for (int t = 0; t <= head.position; ++t)
      sum += scores[t] * static_cast<float>(head.key(t)[head.channels + c]);
    p.store(c, sum / weights);
  }
}

bool simple(Launch& launch, const DecodeAttention& op) {
  const int64_t blocks = op.y.rows() * op.shape.heads;
  auto* scores = launch.scratch<float>(blocks * op.cache.shape()[1]);
  dispatch(op.y.dtype(), [&]<class T>(T) {
    launch(simple_kernel<T>, {blocks, kThreads}, Problem<T>(op), scores, op.sinks.as<float>());
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("packed", fill_packed),
       variant("in_registers", in_registers, {"heads", "kv_heads", "head_size", "window"}),
       variant("simple", simple, {"heads", "kv_heads", "head_size", "window", "sinks"},
               Use::kLastResort)});
});

}  // namespace
}  // namespace kiln::cuda
