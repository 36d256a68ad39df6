#include "cuda/runtime/launch.cuh"
#include "ops/mixed_adapters.h"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 128;

Grid block_for_each(const Tensor& adapters) {
  return {adapters.size(), kThreads, 0, Start::kEarly};
}

template <class T>
__global__ void keep_own_columns_kernel(T* x, const int32_t* adapters, const int32_t* owners,
                                        int64_t cols) {
  await_previous_kernel();
  for (int64_t col = threadIdx.x; col < cols; col += kThreads) {
    if (owners[col] != adapters[blockIdx.x]) x[blockIdx.x * cols + col] = static_cast<T>(0.0F);
  }
}

bool keep_own_columns(Launch& launch, const KeepOwnColumns& op) {
  dispatch(op.x.dtype(), [&]<class T>(T) {
    launch(keep_own_columns_kernel<T>, block_for_each(op.adapters), op.x.as<T>(),
           op.adapters.as<int32_t>(), op.owners.as<int32_t>(), op.x.cols());
  });
  return true;
}

struct Ownership {
  const int32_t *adapters, *ids, *owners;
  int64_t count;

  static Ownership of(const Tensor& adapters, const OwnedTokens& owned) {
    return {adapters.as<int32_t>(), owned.ids.as<int32_t>(), owned.owners.as<int32_t>(),
            owned.ids.size()};
  }
  [[nodiscard]] __device__ bool row_owns(int64_t k) const {
    return owners[k] == adapters[blockIdx.x];
  }
};

template <class T>
__global__ void place_own_embeddings_kernel(T* x, const T* rows, const int32_t* tokens,
                                            Ownership owned, int64_t cols) {
  await_previous_kernel();
  for (int64_t k = 0; k < owned.count; ++k) {
    if (!owned.row_owns(k) || owned.ids[k] != tokens[blockIdx.x]) continue;
    for (int64_t col = threadIdx.x; col < cols; col += kThreads)
      x[blockIdx.x * cols + col] = rows[k * cols + col];
  }
}

bool place_own_embeddings(Launch& launch, const PlaceOwnEmbeddings& op) {
  dispatch(op.x.dtype(), [&]<class T>(T) {
    launch(place_own_embeddings_kernel<T>, block_for_each(op.adapters), op.x.as<T>(),
           op.rows.as<T>(), op.tokens.as<int32_t>(), Ownership::of(op.adapters, op.owned),
           op.x.cols());
  });
  return true;
}

__global__ void place_own_logits_kernel(float* logits, const float* own, Ownership owned,
                                        int64_t cols) {
  await_previous_kernel();
  for (int64_t k = threadIdx.x; k < owned.count; k += kThreads) {
    if (owned.row_owns(k))
      logits[blockIdx.x * cols + owned.ids[k]] = own[blockIdx.x * owned.count + k];
  }
}

bool place_own_logits(Launch& launch, const PlaceOwnLogits& op) {
  launch(place_own_logits_kernel, block_for_each(op.adapters), op.logits.as<float>(),
         op.own.as<float>(), Ownership::of(op.adapters, op.owned), op.logits.cols());
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("rows", keep_own_columns), variant("rows", place_own_embeddings),
                  variant("rows", place_own_logits)});
});

}  // namespace
}  // namespace kiln::cuda
