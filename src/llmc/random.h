#pragma once

// llm.c's random number generators. Its weights, data order and samples follow from their exact
// draws.

#include <array>
#include <span>

#include "core/numeric.h"

namespace kiln::llmc {

/// The standard 32-bit Mersenne twister, laid out as in llm.c's state files. The standard library's
/// has no portable way to read or set its state.
struct Twister {
  static constexpr int kWords = 624;
  static constexpr uint32_t kTwist = 0x9908b0dfU;

  explicit Twister(uint32_t seed = 42);

  uint32_t draw();
  void permute(std::span<int32_t> items);
  /// Draws the normal values that PyTorch's CPU generator would. `values` must hold at least 16.
  void fill_normal(std::span<float> values, float deviation);
  /// Says whether a state that was read from a file is one that the generator can be in.
  [[nodiscard]] bool is_valid() const;

  uint64_t unused = 0;
  int32_t left = 1;  ///< Draws until `words` is refilled. At 1, the next draw refills it.
  uint32_t next = 0;
  std::array<uint32_t, kWords> words{};
  std::array<uint32_t, 2> twists{0, kTwist};
};
static_assert(sizeof(Twister) == 2520);

/// The xorshift64* generator, which llm.c samples text with.
struct Xorshift {
  uint64_t state;

  uint32_t draw() {
    state ^= state >> 12U;
    state ^= state << 25U;
    state ^= state >> 27U;
    return static_cast<uint32_t>((state * 0x2545f4914f6cdd1dULL) >> 32U);
  }
  float uniform() { return static_cast<float>(draw() >> 8U) * 0x1p-24F; }
};

}  // namespace kiln::llmc
