// Stored weights as the tensor cores take them, by integer instructions that any card has.
#pragma once

#include <bit>
#include "cuda/kernels/pack.cuh"
#include "ops/dequantize.h"

namespace kiln::cuda {

// A format has `Codes` for eight weights, which `expand` turns into a pack, given their block's
// scale in both halves of a word. One of 4 bits also gives its `levels`, before any scale.

inline constexpr uint32_t kPairOfOnes = 0x3f803f80;

/// Byte i of the result is the one of these eight that nibble i of `selector` names. A nibble from
/// 8 on gives that byte's sign in all eight bits.
__device__ inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

/// (bits & mask) | ones, in one instruction.
__device__ inline uint32_t masked_or(uint32_t bits, uint32_t mask, uint32_t ones) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(ones));
  return bits;
}

__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return same_bits<uint32_t>(
      __hmul2_rn(same_bits<__nv_bfloat162>(a), same_bits<__nv_bfloat162>(b)));
}

__device__ inline Bf16Pack scaled(Bf16Pack pack, uint32_t scale) {
#pragma unroll
  for (uint32_t& word : pack.words) word = multiply_pairs(word, scale);
  return pack;
}

struct Bf16Format {
  using Codes = Bf16Pack;
  __device__ static Bf16Pack expand(const Codes& codes, uint32_t /*scale*/) { return codes; }
};

/// A code's exponent and fraction, set in bf16's places, are its value · 2⁻¹²⁰, subnormal ones too.
struct E4m3Format {
  using Codes = Pack<uint32_t, 2>;
  __device__ static Bf16Pack expand(const Codes& codes, uint32_t scale) {
    const uint32_t factor = multiply_pairs(scale, 0x7b807b80);
    Bf16Pack pack;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t signed_codes = permute(codes.words[i / 2], 0, i % 2 == 0 ? 0x9180 : 0xb3a2);
      pack.words[i] = multiply_pairs(signed_codes * 16 & 0x87f087f0, factor);
    }
    return pack;
  }
};

/// A code in the fraction of 128 gives 128 + the code, which is 136 + its level.
struct Int4Format {
  using Codes = Pack<uint32_t, 1>;
  __device__ static Bf16Pack expand(const Codes& codes, uint32_t scale) {
    return scaled(levels(codes), scale);
  }
  __device__ static Bf16Pack levels(const Codes& codes) {
    const uint32_t word = codes.words[0];
    Bf16Pack pack;
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t raised =
          masked_or(permute(word >> 4U, word, 0x400 + 0x101 * i), 0x000f000f, 0x43004300);
      pack.words[i] = same_bits<uint32_t>(
          __hsub2_rn(same_bits<__nv_bfloat162>(raised), same_bits<__nv_bfloat162>(0x43084308U)));
    }
    return pack;
  }
};

/// One byte of each of four of NF4's levels in bf16.
template <int Byte, int First>
inline constexpr uint32_t kNf4Bytes = [] {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i)
    bytes |= ((std::bit_cast<uint32_t>(kNf4Levels.at(First + i)) + 0x8000) >> (16 + 8 * Byte)) % 256
             << 8 * i;
  return bytes;
}();

/// `permute` is a table of eight bytes, for four codes at once. A code's top bit then picks between
/// two tables.
struct Nf4Format {
  using Codes = Pack<uint32_t, 1>;
  __device__ static Bf16Pack expand(const Codes& codes, uint32_t scale) {
    return scaled(levels(codes), scale);
  }
  __device__ static Bf16Pack levels(const Codes& codes) {
    const uint32_t entries = codes.words[0] & 0x77777777;
    const uint32_t tables = masked_or(codes.words[0] >> 1U, 0x44444444, 0x32103210);
    Bf16Pack pack;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t low = look_up<0>(entries >> 16 * i, tables >> 16 * i);
      const uint32_t high = look_up<1>(entries >> 16 * i, tables >> 16 * i);
      pack.words[2 * i] = permute(low, high, 0x4051);
      pack.words[2 * i + 1] = permute(low, high, 0x6273);
    }
    return pack;
  }

 private:
  template <int Byte>
  __device__ static uint32_t look_up(uint32_t entries, uint32_t tables) {
    return permute(permute(kNf4Bytes<Byte, 0>, kNf4Bytes<Byte, 4>, entries),
                   permute(kNf4Bytes<Byte, 8>, kNf4Bytes<Byte, 12>, entries), tables);
  }
};

/// Returns body(Format{}), or false for a format that is not among these.
template <class Body>
bool dispatch_format(Quantization format, const Body& body) {
  if (format == Quantization::kNone) return body(Bf16Format{});
  if (format == Quantization::kFp8) return body(E4m3Format{});
  if (format == Quantization::kInt4) return body(Int4Format{});
  return format == Quantization::kNf4 && body(Nf4Format{});
}

}  // namespace kiln::cuda
