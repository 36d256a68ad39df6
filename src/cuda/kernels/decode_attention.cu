#include <bit>

#include "cuda/kernels/decode_attention.cuh"

namespace kiln::cuda {
namespace {

constexpr int kThreads = kAttendingThreads;

template <class T, int W>
__global__ void __launch_bounds__(1024) fill_kernel(T* cache, const T* qkv, int64_t qkv_tokens,
                                                    int64_t seq, int64_t capacity, int channels) {
  const int64_t token = blockIdx.x;
  const T* from = qkv + (token % qkv_tokens * 3 + 1) * channels;
  T* to = cache + (token / seq * capacity + token % seq) * 2 * channels;
  for (unsigned c = threadIdx.x * W; c < 2U * channels; c += blockDim.x * W)
    Pack<T, W>::load(from + c).store(to + c);
}

bool fill_packed(Launch& launch, const FillCache& op) {
  const int64_t seq = op.qkv.shape()[1];
  const Grid grid{op.cache.shape()[0] * seq, launch.block_size(256)};
  dispatch_width(op.qkv.dtype(), rows_are_packed(op.qkv, op.cache),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(fill_kernel<T, W>, grid, op.cache.as<T>(), op.qkv.as<T>(), op.qkv.rows(),
                          seq, op.cache.shape()[1], static_cast<int>(op.qkv.cols() / 3));
                 });
  return true;
}

template <class T>
struct Problem {
  explicit Problem(const DecodeAttention& op)
      : qkv(op.qkv.as<T>()),
        positions(op.positions.as<int32_t>()),
        cache(op.cache.as<T>()),
        y(op.y.as<T>()),
        channels(op.y.cols()),
        heads(static_cast<int>(op.heads)),
        size(static_cast<int>(channels / heads)),
        capacity(static_cast<int>(op.cache.shape()[1])) {}

  // Each block has one head of one row.
  [[nodiscard]] __device__ int64_t row() const { return blockIdx.x / heads; }
  [[nodiscard]] __device__ CachedHead<T> head() const {
    return {cache + row() * capacity * 2 * channels + blockIdx.x % heads * size,
            static_cast<int>(channels), size, __ldcg(positions + row())};
  }
  [[nodiscard]] __device__ Newest<T> newest() const {
    const T* query = qkv + row() * 3 * channels + blockIdx.x % heads * size;
    return {query, query + channels, query + 2 * channels};
  }
  __device__ void store(int c, float value) const { y[int64_t{blockIdx.x} * size + c] = value; }

  const T* qkv;
  const int32_t* positions;
  T *cache, *y;
  int64_t channels;
  int heads, size, capacity;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) in_registers_kernel(Problem<T> p, int lanes) {
  release_next_kernel();
  const CachedHead<T> head = p.head();
  const float y = attend(head, lanes, shared_memory<Mixture<kPackWidth<T>>>(), [&] {
    head.bring_to_l2();
    await_previous_kernel();
    return p.newest();
  });
  if (const auto c = static_cast<int>(threadIdx.x); c < p.size) p.store(c, y);
}

bool in_registers(Launch& launch, const DecodeAttention& op) {
  const int64_t bytes = op.y.cols() / op.heads * size_of(op.y.dtype());
  if (bytes % 16 != 0 || bytes / 16 > kWarp || !all_aligned(op.qkv, op.cache)) return false;
  const auto lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(bytes / 16)));
  dispatch(op.y.dtype(), [&]<class T>(T) {
    const int64_t shared_bytes = kAttendingWarps * lanes * int64_t{sizeof(Mixture<kPackWidth<T>>)};
    launch.prefer_shared_memory(in_registers_kernel<T>);
    launch(in_registers_kernel<T>, {op.y.rows() * op.heads, kThreads, shared_bytes, Start::kEarly},
           Problem<T>(op), lanes);
  });
  return true;
}

/// A thread for each key, and then for each column. Any size works.
template <class T>
__global__ void __launch_bounds__(kThreads) simple_kernel(Problem<T> p, float* scores) {
  const CachedHead<T> head = p.head();
  const Newest<T> newest = p.newest();
  scores += int64_t{blockIdx.x} * p.capacity;
  const auto own = static_cast<int>(threadIdx.x);
  for (int c = own; c < p.size; c += kThreads) {
    head.key(head.position)[c] = newest.key[c];
    head.value(head.position)[c] = newest.value[c];
  }
  __syncthreads();
  float largest = Max::kNeutral;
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
  weights = block_reduce<Add>(weights);
  for (int c = own; c < p.size; c += kThreads) {
    float sum = 0;
    for (int t = 0; t <= head.position; ++t)
      sum += scores[t] * static_cast<float>(head.value(t)[c]);
    p.store(c, sum / weights);
  }
}

bool simple(Launch& launch, const DecodeAttention& op) {
  const int64_t blocks = op.y.rows() * op.heads;
  auto* scores = launch.scratch<float>(blocks * op.cache.shape()[1]);
  dispatch(op.y.dtype(), [&]<class T>(T) {
    launch(simple_kernel<T>, {blocks, kThreads}, Problem<T>(op), scores);
  });
  return true;
}

}  // namespace

Variants decode_attention_variants() {
  return {variant("packed", fill_packed), variant("in_registers", in_registers),
          variant("simple", simple)};
}

}  // namespace kiln::cuda
