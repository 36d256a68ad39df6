#include "llmc/random.h"

#include <cmath>
#include <numbers>
#include <utility>

namespace kiln::llmc {
namespace {

constexpr int64_t kGroup = 16;

/// Applies the Box-Muller transform in place, to each pair of uniform values that are 8 apart.
void to_normal(float* group, float deviation) {
  for (int64_t j = 0; j < kGroup / 2; ++j) {
    const float radius = std::sqrt(-2 * std::log(1 - group[j] + 1e-12F));
    const auto angle = static_cast<float>(2 * std::numbers::pi * group[j + kGroup / 2]);
    group[j] = radius * std::cos(angle) * deviation;
    group[j + kGroup / 2] = radius * std::sin(angle) * deviation;
  }
}

}  // namespace

Twister::Twister(uint32_t seed) {
  words[0] = seed;
  for (uint32_t i = 1; i < kWords; ++i)
    words[i] = 1812433253U * (words[i - 1] ^ (words[i - 1] >> 30U)) + i;
}

uint32_t Twister::draw() {
  constexpr int kShift = 397;
  if (--left == 0) {
    for (int i = 0; i < kWords; ++i) {
      const uint32_t joined = (words[i] & 0x80000000U) | (words[(i + 1) % kWords] & 0x7fffffffU);
      words[i] = words[(i + kShift) % kWords] ^ (joined >> 1U) ^ twists[joined & 1U];
    }
    left = kWords;
    next = 0;
  }
  uint32_t y = words[next++];
  y ^= y >> 11U;
  y ^= (y << 7U) & 0x9d2c5680U;
  y ^= (y << 15U) & 0xefc60000U;
  return y ^ (y >> 18U);
}

void Twister::permute(std::span<int32_t> items) {
  for (std::size_t count = items.size(); count > 1; --count)
    std::swap(items[count - 1], items[draw() % count]);
}

void Twister::fill_normal(std::span<float> values, float deviation) {
  const auto fill = [&](std::span<float> part) {
    for (float& value : part) value = static_cast<float>(draw() & 0xffffffU) * 0x1p-24F;
    const int64_t groups = std::ssize(part) / kGroup;
#pragma omp parallel for if (groups > 256)
    for (int64_t group = 0; group < groups; ++group) to_normal(&part[group * kGroup], deviation);
  };
  fill(values);
  if (values.size() % kGroup != 0) fill(values.last(kGroup));
}

bool Twister::is_valid() const {
  const bool fresh = left == 1 && next == 0;
  return twists == Twister().twists &&
         (fresh || (left >= 1 && left <= kWords && std::cmp_equal(next, kWords + 1 - left)));
}

}  // namespace kiln::llmc
