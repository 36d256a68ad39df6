#pragma once

#include <algorithm>

#include "core/numeric.h"

namespace kiln::cpu {

#ifdef __x86_64__
template <class Kernel>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma"),
  gnu::flatten]] auto with_avx512(Kernel kernel) {
  return kernel();
}

template <class Kernel>
[[gnu::target("avx2,fma"), gnu::flatten]] auto with_avx2(Kernel kernel) {
  return kernel();
}
#endif

/// Calls a copy of `kernel` that is compiled, with all that it calls, for this processor's widest
/// vectors. It must not contain an OpenMP parallel region, whose body would stay on the baseline.
template <class Kernel>
auto with_simd(Kernel kernel) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) return with_avx512(kernel);
  if (__builtin_cpu_supports("avx2")) return with_avx2(kernel);
#endif
  return kernel();
}

/// eˣ within 2 ulp, for loops that must vectorise. It is 0 below e⁻⁸⁷ and stops growing at e⁸⁸.
[[gnu::always_inline]] inline float simd_exp(float x) {
  // eˣ = 2ⁿ · eʳ with |r| ≤ ln(2)/2. Adding 1.5·2²³ rounds to an integer in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  constexpr float kLn2High = 355.0F / 512;  // Few enough bits that n times it is exact.
  constexpr float kLn2Low = -2.12194440e-4F;
  const float bounded = std::min(std::max(x, -87.0F), 88.0F);
  const float shifted = bounded * kLog2E + kRounder;
  const float n = shifted - kRounder;
  const float r = (bounded - n * kLn2High) - n * kLn2Low;
  float series = 1.0F / 5040;
  series = series * r + 1.0F / 720;
  series = series * r + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  series = series * r + 1;
  series = series * r + 1;
  const auto power = same_bits<float>((same_bits<uint32_t>(shifted) + 127U) << 23U);
  return x < -87.0F ? 0.0F : series * power;
}

/// Splits [0, count) into pieces of `piece` and calls body(first, size) on all threads.
template <class Body>
void for_pieces(int64_t count, int64_t piece, const Body& body) {
#pragma omp parallel for if (count > piece)
  for (int64_t first = 0; first < count; first += piece)
    body(first, std::min(piece, count - first));
}

/// `for_pieces` with a body that runs under `with_simd`.
template <class Body>
void for_simd_pieces(int64_t count, int64_t piece, const Body& body) {
  for_pieces(count, piece,
             [&](int64_t first, int64_t size) { with_simd([=, &body] { body(first, size); }); });
}

/// Enough elements to be worth a thread's while.
inline constexpr int64_t kPiece = 8192;
/// Columns that one thread sums at a time: whole cache lines that stay in registers or L1.
inline constexpr int64_t kColumnPiece = 64;

/// Σ eˣ = e^largest · sum
struct ExpSum {
  float largest;
  double sum;  ///< In fp32, the many terms below half an ulp of the sum would be lost.
};
[[nodiscard]] ExpSum sum_of_exps(const float* x, int64_t count);
/// log Σ eˣ
[[nodiscard]] float log_sum_exp(const float* x, int64_t count);
/// x ← scale · e^(x − shift)
void exp_in_place(float* x, int64_t count, float shift, float scale);
/// to += from
void add_to(float* to, const float* from, int64_t count);
[[nodiscard]] float dot(const float* a, const float* b, int64_t count);

}  // namespace kiln::cpu
