#pragma once

// Blocks that run together pass bf16 values through L2. Each value is written once, over a blank
// that no result has, so a reader needs no flag and no fence: it reads until no blank is left.

#include "cuda/kernels/pack.cuh"

namespace kiln::cuda::hopper {

inline constexpr uint32_t kBlank = 0xffff;  // Rounding to bf16 makes each NaN 0x7fff.

__device__ inline Bf16Pack blank_pack() {
  constexpr uint32_t kPair = kBlank << 16U | kBlank;
  return {{kPair, kPair, kPair, kPair}};
}

/// By the whole grid, which must then meet. `size` is a whole number of packs.
__device__ inline void blank(bf16* mail, int size) {
  constexpr int kW = kPackWidth<bf16>;
#pragma unroll 1
  for (int64_t i = thread_index() * kW; i < size; i += int64_t{gridDim.x} * blockDim.x * kW)
    blank_pack().store(mail + i);
}

__device__ inline void post(bf16* to, float value) {
  asm volatile("st.relaxed.gpu.global.b16 [%0], %1;" ::"l"(to),
               "h"(__bfloat16_as_ushort(bf16{value}))
               : "memory");
}

__device__ inline Bf16Pack peek(const bf16* from) {
  Bf16Pack pack;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]), "=r"(pack.words[3])
               : "l"(from)
               : "memory");
  return pack;
}

__device__ inline bool has_blank(const Bf16Pack& pack) {
  const uint32_t largest =
      __vmaxu2(__vmaxu2(pack.words[0], pack.words[1]), __vmaxu2(pack.words[2], pack.words[3]));
  return largest >> 16U == kBlank || (largest & kBlank) == kBlank;
}

/// `pack` is what `peek` gave.
__device__ inline Bf16Pack receive(const bf16* from, Bf16Pack pack) {
#pragma unroll 1
  while (has_blank(pack)) pack = peek(from);
  return pack;
}
__device__ inline Bf16Pack receive(const bf16* from) { return receive(from, peek(from)); }

/// Reads each of the packs that is still blank from `address(i)`. The reads go out together, so
/// many packs take hardly longer than one.
template <int Count, class Address>
__device__ void receive_all(Bf16Pack (&packs)[Count], const Address& address) {
#pragma unroll 1
  for (bool has_read = true; has_read;) {
    has_read = false;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (!has_blank(packs[i])) continue;
      packs[i] = peek(address(i));
      has_read = true;
    }
  }
}

}  // namespace kiln::cuda::hopper
