#pragma once

#include "core/numeric.h"

namespace kiln {

/// What random numbers are for. Two purposes never share a stream.
enum class Purpose : uint8_t { kInit, kShuffle, kDropout, kRounding, kSampling, kLab };

/// A counter-based stream: draw i is a pure function of (key, i), so any thread can make any draw,
/// and a backward pass can make the forward pass's draws again. The function is SplitMix64.
class Random {
 public:
  Random() = default;
  Random(uint64_t seed, Purpose purpose, uint64_t step = 0, uint64_t site = 0)
      : key_(Random(seed).fork(static_cast<uint64_t>(purpose)).fork(step).fork(site).key_) {}

  [[nodiscard]] KILN_HOST_DEVICE uint64_t bits(uint64_t index) const {
    uint64_t z = key_ + (index + 1) * 0x9e3779b97f4a7c15ULL;
    z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27U)) * 0x94d049bb133111ebULL;
    return z ^ (z >> 31U);
  }

  /// Four neighbours share one 64-bit draw, which packed kernels make only once.
  [[nodiscard]] KILN_HOST_DEVICE uint16_t bits16(uint64_t index) const {
    return quarter(bits(index / 4), index % 4);
  }
  KILN_HOST_DEVICE static uint16_t quarter(uint64_t draw, uint64_t which) {
    return static_cast<uint16_t>(draw >> (16 * which));
  }

  /// Uniform in [0, 1).
  [[nodiscard]] double uniform(uint64_t index) const {
    return static_cast<double>(bits(index) >> 11U) * 0x1p-53;
  }

  /// A uniform number of 24 bits, since rounding the double could give 1.
  [[nodiscard]] float uniform_float(uint64_t index) const {
    return static_cast<float>(bits(index) >> 40U) * 0x1p-24F;
  }

  /// An independent stream for each label.
  [[nodiscard]] Random fork(uint64_t label) const { return Random(bits(label)); }

 private:
  explicit Random(uint64_t key) : key_(key) {}

  uint64_t key_ = 0;
};

/// Fills `out` with normal values of mean 0. The result does not depend on the number of threads.
void fill_normal(float* out, int64_t count, float deviation, Random random);

/// Where `index` lands in a random permutation of [0, count), in constant time and memory.
[[nodiscard]] int64_t permuted(int64_t index, int64_t count, Random random);

}  // namespace kiln
