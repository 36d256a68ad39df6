#include "cuda/kernels/paged_attention.cuh"
#include "cuda/kernels/reduce.cuh"

namespace kiln::cuda {
namespace {

constexpr int kKeysAtOnce = 128;        // A block has a thread for each.
constexpr int64_t kLargestHead = 4096;  // Its query and its sums must fit in shared memory.

/// A block for each row.
template <class T, class Cached>
__global__ void __launch_bounds__(kKeysAtOnce) store_in_pages_kernel(PagedProblem<T, Cached> p) {
  const int64_t row = blockIdx.x;
  const T* from = p.qkv + row * p.shape.qkv_width() + p.shape.query_width();
  Cached* to = p.cache + p.offset_of(row, p.positions[row]);
  for (int64_t c = threadIdx.x; c < 2 * p.shape.kv_width(); c += kKeysAtOnce)
    to[c] = static_cast<Cached>(from[c]);
}

/// A block for each head of each row. It takes the keys a stretch at a time, first with a thread
/// for each key and then with one for each column. The sums so far are relative to the largest
/// score so far, and are scaled down whenever that grows.
template <class T, class Cached>
__global__ void __launch_bounds__(kKeysAtOnce) attend_to_pages_kernel(PagedProblem<T, Cached> p) {
  __shared__ float weights[kKeysAtOnce];
  __shared__ int64_t offsets[kKeysAtOnce];
  const auto size = static_cast<int>(p.shape.head_size);
  auto* query = shared_memory<float>();
  float* sums = query + size;
  const int64_t row = blockIdx.x / p.shape.heads;
  const int64_t head = blockIdx.x % p.shape.heads;
  const Cached* keys = p.cache + head / p.shape.group() * size;
  const Cached* values = keys + p.shape.kv_width();
  const auto own = static_cast<int>(threadIdx.x);
  for (int c = own; c < size; c += kKeysAtOnce) {
    query[c] = static_cast<float>(p.qkv[row * p.shape.qkv_width() + head * size + c]);
    sums[c] = 0;
  }
  const int end = p.positions[row] + 1;
  float largest = p.sinks != nullptr ? p.sinks[head] : -1e30F;
  float total = p.sinks != nullptr ? 1 : 0;
  for (auto first = static_cast<int>(p.shape.first_key(end - 1)); first < end;
       first += kKeysAtOnce) {
    __syncthreads();
    const int count = min(kKeysAtOnce, end - first);
    float score = -1e30F;
    if (own < count) {
      const Cached* key = keys + (offsets[own] = p.offset_of(row, first + own));
      float dot = 0;
#pragma unroll 8
      for (int c = 0; c < size; ++c) dot += query[c] * static_cast<float>(key[c]);
      score = dot * rsqrtf(static_cast<float>(size));
    }
    const float before = largest;
    largest = fmaxf(largest, block_reduce<Max>(score));
    const float shrink = expf(before - largest);
    weights[own] = own < count ? expf(score - largest) : 0;
    total = total * shrink + block_reduce<Add>(weights[own]);
    for (int c = own; c < size; c += kKeysAtOnce) {
      float sum = 0;
#pragma unroll 8
      for (int k = 0; k < count; ++k)
        sum += weights[k] * static_cast<float>(values[offsets[k] + c]);
      sums[c] = sums[c] * shrink + sum;
    }
  }
  for (int c = own; c < size; c += kKeysAtOnce)
    p.y[int64_t{blockIdx.x} * size + c] = sums[c] / total;
}

bool paged_simple(Launch& launch, const PagedAttention& op) {
  if (op.shape.head_size > kLargestHead) return false;
  store_in_pages(launch, op);
  dispatch(op.y.dtype(), [&]<class T>(T) {
    dispatch_cache<T>(op, [&]<class Cached>(Cached) {
      launch(attend_to_pages_kernel<T, Cached>,
             {op.y.rows() * op.shape.heads, kKeysAtOnce,
              2 * op.shape.head_size * int64_t{sizeof(float)}},
             PagedProblem<T, Cached>(op));
    });
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("mma", mma_paged_attention, {"heads", "kv_heads", "head_size", "window", "sinks"}),
       variant("simple", paged_simple, {"heads", "kv_heads", "head_size", "window", "sinks"},
               Use::kLastResort),
       variant("mma", mma_paged_decode_attention,
               {"heads", "kv_heads", "head_size", "window", "sinks", "frequencies", "factor",
                "q_weight", "k_weight", "epsilon"})});
});

}  // namespace

void store_in_pages(const Launch& launch, const PagedAttention& op) {
  dispatch(op.y.dtype(), [&]<class T>(T) {
    dispatch_cache<T>(op, [&]<class Cached>(Cached) {
      launch(store_in_pages_kernel<T, Cached>, {op.y.rows(), kKeysAtOnce},
             PagedProblem<T, Cached>(op));
    });
  });
}

}  // namespace kiln::cuda
