#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/paged_attention.h"

namespace kiln::cuda {
namespace {

constexpr int kKeysAtOnce = 128;        // A block has a thread for each.
constexpr int64_t kLargestHead = 4096;  // Its query and its sums must fit in shared memory.

template <class T>
struct PagedProblem {
  explicit PagedProblem(const PagedAttention& op)
      : qkv(op.qkv.as<T>()),
        positions(op.positions.as<int32_t>()),
        page_tables(op.page_tables.as<int32_t>()),
        cache(op.cache.as<T>()),
        y(op.y.as<T>()),
        shape(op.shape),
        table_width(op.page_tables.cols()),
        page_size(static_cast<int>(op.cache.shape()[1])) {}

  /// Where the keys of token t of a row's sequence start in the cache.
  [[nodiscard]] __device__ int64_t offset_of(int64_t row, int t) const {
    const int64_t page = page_tables[row * table_width + t / page_size];
    return (page * page_size + t % page_size) * 2 * shape.kv_width();
  }

  const T* qkv;
  const int32_t *positions, *page_tables;
  T *cache, *y;
  AttentionShape shape;
  int64_t table_width;
  int page_size;
};

/// A block for each row.
template <class T>
__global__ void __launch_bounds__(kKeysAtOnce) store_in_pages_kernel(PagedProblem<T> p) {
  const int64_t row = blockIdx.x;
  const T* from = p.qkv + row * p.shape.qkv_width() + p.shape.query_width();
  T* to = p.cache + p.offset_of(row, p.positions[row]);
  for (int64_t c = threadIdx.x; c < 2 * p.shape.kv_width(); c += kKeysAtOnce) to[c] = from[c];
}

/// A block for each head of each row. It takes the keys a stretch at a time, first with a thread
/// for each key and then with one for each column. The sums so far are relative to the largest
/// score so far, and are scaled down whenever that grows.
template <class T>
__global__ void __launch_bounds__(kKeysAtOnce) attend_to_pages_kernel(PagedProblem<T> p) {
  __shared__ float weights[kKeysAtOnce];
  __shared__ int64_t offsets[kKeysAtOnce];
  const auto size = static_cast<int>(p.shape.head_size);
  auto* query = shared_memory<float>();
  float* sums = query + size;
  const int64_t row = blockIdx.x / p.shape.heads;
  const int64_t head = blockIdx.x % p.shape.heads;
  const T* keys = p.cache + head / p.shape.group() * size;
  const T* values = keys + p.shape.kv_width();
  const auto own = static_cast<int>(threadIdx.x);
  for (int c = own; c < size; c += kKeysAtOnce) {
    query[c] = static_cast<float>(p.qkv[row * p.shape.qkv_width() + head * size + c]);
    sums[c] = 0;
  }
  const int end = p.positions[row] + 1;
  float largest = -1e30F;
  float total = 0;
  for (auto first = static_cast<int>(p.shape.first_key(end - 1)); first < end;
       first += kKeysAtOnce) {
    __syncthreads();
    const int count = min(kKeysAtOnce, end - first);
    float score = -1e30F;
    if (own < count) {
      const T* key = keys + (offsets[own] = p.offset_of(row, first + own));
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
  dispatch(op.y.dtype(), [&]<class T>(T) {
    const PagedProblem<T> problem(op);
    launch(store_in_pages_kernel<T>, {op.y.rows(), kKeysAtOnce}, problem);
    launch(attend_to_pages_kernel<T>,
           {op.y.rows() * op.shape.heads, kKeysAtOnce,
            2 * op.shape.head_size * int64_t{sizeof(float)}},
           problem);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("simple", paged_simple, {"heads", "kv_heads", "head_size", "window"})});
});

}  // namespace

}  // namespace kiln::cuda
