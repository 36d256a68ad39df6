#pragma once

// The arithmetic of a decoding matmul in bf16, on one pack for each thread.

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"

namespace kiln::cuda {

using NormPack = Pack<float, kPackWidth<bf16>>;

/// Copies packs of weights to shared memory. A weight is read once, so L2 should let it go before
/// the activations, the cache and the kernels' code.
class WeightCopier {
 public:
  __device__ WeightCopier() {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy_));
  }

  /// A pack that does not exist is not read, and becomes zeros.
  __device__ void start(uint32_t to, const void* from, bool exists = true) const {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
                 "l"(from), "r"(exists ? 16 : 0), "l"(policy_)
                 : "memory");
  }

 private:
  uint64_t policy_ = 0;
};

/// As WeightCopier::start, for four bytes. They pass through L1, which has their neighbours ready.
__device__ inline void copy_word_if(bool is_wanted, uint32_t to, const void* from, bool exists) {
  if (is_wanted)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
                 "r"(exists ? 4 : 0)
                 : "memory");
}

/// Copies up to 16 bytes to shared memory, with zeros after them.
__device__ inline void copy_bytes(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

/// __pipeline_wait_prior, which stops counting at 8.
template <int Groups>
__device__ void wait_for_all_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Groups) : "memory");
}

/// Adds a pack's Σ x and Σ x².
__device__ inline void add_moments(float2& moments, const Bf16Pack& x) {
#pragma unroll
  for (int j = 0; j < kPackWidth<bf16>; ++j) moments = {moments.x + x[j], moments.y + x[j] * x[j]};
}

/// Σ x and Σ x² over the warp. The variance comes from these, which saves a barrier and errs far
/// less than bf16 does.
__device__ inline float2 warp_moments(const Bf16Pack& x) {
  float2 moments{};
  add_moments(moments, x);
  return {warp_reduce<Add>(moments.x), warp_reduce<Add>(moments.y)};
}

struct NormSettings {
  float per_channel;  ///< 1 / C
  float epsilon;
  bool rms;
};

/// LayerNorm or RMSNorm, given the row's moments.
__device__ inline Bf16Pack normalised(const Bf16Pack& x, float2 moments, const NormSettings& norm,
                                      const NormPack& weight, const NormPack& bias) {
  const float mean = norm.rms ? 0 : moments.x * norm.per_channel;
  const float rstd = rsqrtf(fmaxf(moments.y * norm.per_channel - mean * mean, 0) + norm.epsilon);
  auto y = x.floats();
#pragma unroll
  for (int j = 0; j < kPackWidth<bf16>; ++j) y[j] = (y[j] - mean) * rstd * weight[j] + bias[j];
  return Bf16Pack::of(y);
}

/// Normalises a pack, given the moments of each of the row's warps.
template <int Warps>
__device__ Bf16Pack normalised(const Bf16Pack& x, const float2* of_warp, const NormSettings& norm,
                               const NormPack& weight, const NormPack& bias) {
  float2 moments{};
#pragma unroll
  for (int i = 0; i < Warps; ++i) moments = {moments.x + of_warp[i].x, moments.y + of_warp[i].y};
  return normalised(x, moments, norm, weight, bias);
}

/// The tensor cores' 16 × 8 × 16 product. Lane 4g + t holds four of the 16 terms: of a's row g in
/// words 0 and 2, of its row g + 8 in words 1 and 3, and of b's column g. It gets columns 2t and
/// 2t + 1 of those two rows. The terms may come in any order, so a pack's words serve as they lie.
// NOLINTNEXTLINE(readability-non-const-parameter): the PTX writes to it.
__device__ inline void multiply_add(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, "
      "{%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
__device__ inline void multiply_add(Floats<4>& sums, const Bf16Pack& a, uint32_t b0, uint32_t b1) {
  multiply_add(sums.at, a.words, b0, b1);
}

/// A pack as the left operand of that product, with words 0 and 1 in row g, and 2 and 3 in row g
/// + 8.
__device__ inline Bf16Pack as_fragment(const Bf16Pack& pack) {
  return {{pack.words[0], pack.words[2], pack.words[1], pack.words[3]}};
}

inline constexpr int kTileOutputs = 8;  // The n of that product.
inline constexpr int kChunkPacks = 4;   // Two such products take a pack from each of four lanes.

/// A lane's pack of a chunk in each of its two rows, as the left operands of two products.
struct RowChunk {
  Bf16Pack halves[2];

  __device__ static RowChunk of(const Bf16Pack& upper, const Bf16Pack& lower) {
    return {{{{upper.words[0], lower.words[0], upper.words[1], lower.words[1]}},
             {{upper.words[2], lower.words[2], upper.words[3], lower.words[3]}}}};
  }
  __device__ void multiply(Floats<4>& sums, const Bf16Pack& right) const {
    multiply_add(sums, halves[0], right.words[0], right.words[1]);
    multiply_add(sums, halves[1], right.words[2], right.words[3]);
  }
};

/// A warp's sums for eight rows and a tile of outputs. Words 0 and 1 of two packs meet in the upper
/// half of one product, and words 2 and 3 in the lower half of another.
class TileSums {
 public:
  /// Lane 4g + t gives pack t of a chunk, from the inputs of row g and the weights of output g.
  __device__ void add(const Bf16Pack& inputs, const Bf16Pack& weights) {
    const Bf16Pack fragment = as_fragment(inputs);
    multiply_add(upper_, fragment, weights.words[0], weights.words[1]);
    multiply_add(lower_, fragment, weights.words[2], weights.words[3]);
  }

  /// Lane 4g + t gets outputs 2t and 2t + 1 of row g.
  [[nodiscard]] __device__ Floats<2> total() const {
    return {{upper_[0] + lower_[2], upper_[1] + lower_[3]}};
  }

 private:
  Floats<4> upper_{}, lower_{};
};

}  // namespace kiln::cuda
