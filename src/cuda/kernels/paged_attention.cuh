#pragma once

#include <cuda_fp8.h>
#include "cuda/kernels/pack.cuh"
#include "ops/paged_attention.h"

namespace kiln::cuda {

using E4m3 = __nv_fp8_e4m3;

/// Calls `body` with a value of the C++ type of the cache's elements, given that of the others.
template <class T, class Body>
void dispatch_cache(const PagedAttention& op, const Body& body) {
  op.cache.dtype() == DType::kE4M3 ? body(E4m3{}) : body(T{});
}

template <class T, class Cached>
struct PagedProblem {
  explicit PagedProblem(const PagedAttention& op)
      : qkv(op.qkv.as<T>()),
        positions(op.positions.as<int32_t>()),
        page_tables(op.page_tables.as<int32_t>()),
        cache(static_cast<Cached*>(op.cache.data())),
        y(op.y.as<T>()),
        sinks(op.sinks.as<float>()),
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
  Cached* cache;
  T* y;
  const float* sinks;
  AttentionShape shape;
  int64_t table_width;
  int page_size;
};

/// Copies each row's key and value to its place in the cache.
void store_in_pages(const Launch& launch, const PagedAttention& op);

// The variants on tensor cores, in paged_attention_mma.cu.
bool mma_paged_attention(Launch& launch, const PagedAttention& op);
bool mma_paged_decode_attention(Launch& launch, const PagedDecodeAttention& op);

}  // namespace kiln::cuda
