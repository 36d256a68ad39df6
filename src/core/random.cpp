#include "core/random.h"

#include <bit>
#include <cmath>
#include <numbers>

namespace kiln {

void fill_normal(float* out, int64_t count, float deviation, Random random) {
  // Box-Muller: one draw gives two 24-bit uniforms, and those give two normals.
#pragma omp parallel for if (count > 4096)
  for (int64_t i = 0; i < count; i += 2) {
    const uint64_t draw = random.bits(i / 2);
    const float u = static_cast<float>((draw >> 40U) + 1) * 0x1p-24F;
    const float turn = static_cast<float>(draw & 0xffffffU) * 0x1p-24F;
    const float radius = deviation * std::sqrt(-2 * std::log(u));
    const float angle = 2 * std::numbers::pi_v<float> * turn;
    const float cosine = std::cos(angle);
    const float sine = std::sin(angle);
    out[i] = radius * cosine;
    if (i + 1 < count) out[i + 1] = radius * sine;
  }
}

int64_t permuted(int64_t index, int64_t count, Random random) {
  // A Feistel network permutes [0, 4^half). Repeating it until the value is below `count` keeps it
  // a permutation, and takes under four tries on average.
  constexpr uint64_t kRounds = 6;
  const auto limit = static_cast<uint64_t>(count);
  const auto half = static_cast<uint64_t>(std::bit_width(limit) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto value = static_cast<uint64_t>(index);
  while (true) {
    for (uint64_t round = 0; round < kRounds; ++round) {
      const uint64_t low = value & mask;
      value = (low << half) | (((value >> half) ^ random.bits(low * kRounds + round)) & mask);
    }
    if (value < limit) return static_cast<int64_t>(value);
  }
}

}  // namespace kiln
