#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <array>
#include "cpu/dequantize.h"
#include "cpu/vector_register.h"

namespace kiln::cpu {

/// Expands the codes of 2 · Lanes weights into two registers. Of a format with four bits, the first
/// register gets the even weights and the second the odd ones.
template <int Lanes, Quantization Format>
struct CodeRegisters {
  static void decode(const uint8_t* codes, float scale, std::array<Register<Lanes>, 2>& to) {
    std::array<float, std::size_t{2} * Lanes> weights{};
    decode_weights(Format, codes, scale, weights);
    for (int i = 0; i < 2 * Lanes; ++i)
      to[has_four_bits(Format) ? i % 2 : i / Lanes]
          .value[has_four_bits(Format) ? i / 2 : i % Lanes] = weights[i];
  }
};

#ifdef __x86_64__
/// E4M3 is fp16 with one bit less of exponent. So a code that is widened with its sign, shifted by
/// 7 and masked with this reads in fp16 as its value / 256, also where it is subnormal.
inline constexpr int16_t kE4m3InFp16 = ~0x4000;

// NOLINTBEGIN(portability-simd-intrinsics): the template above is the portable form.
template <Quantization Format>
struct CodeRegisters<16, Format> {
  [[gnu::target("avx512f,avx512bw,avx512vl")]] static void decode(const uint8_t* codes, float scale,
                                                                  std::array<Register<16>, 2>& to) {
    // GCC 12 takes the unmasked forms of these intrinsics to read undefined values.
    constexpr __mmask16 kAll = 0xffff;
    const auto* bytes = reinterpret_cast<const __m128i*>(codes);
    if constexpr (has_four_bits(Format)) {
      const __m512 levels = _mm512_loadu_ps(levels_of(Format).data()) * scale;
      const __m512i pairs = _mm512_maskz_cvtepu8_epi32(kAll, _mm_loadu_si128(bytes));
      to[0].value =
          _mm512_maskz_permutexvar_ps(kAll, _mm512_maskz_srli_epi32(kAll, pairs, 4), levels);
      to[1].value = _mm512_maskz_permutexvar_ps(kAll, pairs, levels);
      return;
    }
    for (int i = 0; i < 2; ++i) {
      const __m128i own = _mm_loadu_si128(bytes + i);
      if constexpr (Format == Quantization::kFp8) {
        const __m256i halves =
            _mm256_slli_epi16(_mm256_cvtepi8_epi16(own), 7) & _mm256_set1_epi16(kE4m3InFp16);
        to[i].value = _mm512_maskz_cvtph_ps(kAll, halves) * (256 * scale);
      } else {
        to[i].value = _mm512_maskz_cvtepi32_ps(kAll, _mm512_maskz_cvtepi8_epi32(kAll, own)) * scale;
      }
    }
  }
};

template <Quantization Format>
struct CodeRegisters<8, Format> {
  [[gnu::target("avx2,f16c")]] static void decode(const uint8_t* codes, float scale,
                                                  std::array<Register<8>, 2>& to) {
    for (int64_t i = 0; i < 2; ++i) {
      const __m128i own = _mm_loadu_si64(codes + (has_four_bits(Format) ? 0 : 8 * i));
      if constexpr (has_four_bits(Format)) {
        // A permutation looks up eight levels, so the code's fourth bit picks between two.
        const __m256i index = _mm256_srli_epi32(_mm256_cvtepu8_epi32(own), i == 0 ? 4 : 0);
        const float* levels = levels_of(Format).data();
        to[i].value =
            _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(levels) * scale, index),
                             _mm256_permutevar8x32_ps(_mm256_loadu_ps(levels + 8) * scale, index),
                             _mm256_castsi256_ps(_mm256_slli_epi32(index, 28)));
      } else if constexpr (Format == Quantization::kFp8) {
        const __m128i halves =
            _mm_slli_epi16(_mm_cvtepi8_epi16(own), 7) & _mm_set1_epi16(kE4m3InFp16);
        to[i].value = _mm256_cvtph_ps(halves) * (256 * scale);
      } else {
        to[i].value = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(own)) * scale;
      }
    }
  }
};
// NOLINTEND(portability-simd-intrinsics)
#endif

}  // namespace kiln::cpu
