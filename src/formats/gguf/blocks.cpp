#include "formats/gguf/blocks.h"

#include <algorithm>

#include "formats/fp16.h"

namespace kiln::gguf {
namespace {

using Values = std::span<const float>;

/// Where some bits of a code lie in an array of bytes.
struct BitField {
  std::size_t byte, shift, width;

  [[nodiscard]] unsigned in(std::span<const uint8_t> bytes) const {
    return (unsigned{bytes[byte]} >> shift) & ((1U << width) - 1);
  }
  void set(std::span<uint8_t> bytes, unsigned bits) const {
    bytes[byte] |= static_cast<uint8_t>((bits & ((1U << width) - 1)) << shift);
  }
};

/// Of each 2 · `half` values, the first half takes the low nibbles of `half` bytes, and the second
/// half their high ones.
BitField nibble_of(std::size_t i, std::size_t half) {
  return {i / (2 * half) * half + i % half, i / half % 2 * 4, 4};
}
BitField fifth_bit_of(std::size_t i) { return {i / 8, i % 8, 1}; }
BitField top_two_bits_of(std::size_t i) { return {i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2}; }

/// The low four bits and the high two of a Q4_K part's step, or of its depth.
std::pair<BitField, BitField> six_bits_of(std::size_t part, bool is_depth) {
  const std::size_t byte = part % 4 + (is_depth ? 4 : 0);
  if (part < 4) return {{byte, 0, 4}, {byte, 4, 2}};
  return {{part + 4, is_depth ? 4U : 0U, 4}, {byte, 6, 2}};
}

/// The values origin + step · code, for the codes from 0 to `top`.
struct Grid {
  float origin, step, top;

  [[nodiscard]] unsigned code_of(float value) const {
    const float place = step == 0 ? 0 : std::clamp((value - origin) / step, 0.0F, top);
    return static_cast<unsigned>(2 * place + 1) / 2;
  }
  /// A grid whose middle code stands for 0.
  [[nodiscard]] static Grid centred(float step, float top) {
    return {-step * (top + 1) / 2, step, top};
  }
};

/// The sums of a weighted least-squares fit of values x to their codes c on a grid. A value's
/// weight grows with its size, since a matrix's large entries matter most.
struct Fit {
  Fit(Values values, double base_weight, const Grid& grid, double middle) {
    for (const float x : values) {
      const double weight = base_weight + std::abs(x);
      const double code = grid.code_of(x) - middle;
      w += weight;
      wc += weight * code;
      wcc += weight * code * code;
      wx += weight * x;
      wcx += weight * code * x;
    }
  }
  /// The squared error of origin + step · c, less the part that no grid changes.
  [[nodiscard]] double error(double origin, double step) const {
    return origin * (origin * w + 2 * step * wc - 2 * wx) + step * (step * wcc - 2 * wcx);
  }

  double w = 0, wc = 0, wcc = 0, wx = 0, wcx = 0;
};

double root_mean_square(Values values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares / static_cast<double>(values.size()));
}

float extreme_of(Values values) {
  return std::ranges::max(values, {}, [](float value) { return std::abs(value); });
}

constexpr int kTries = 8;  ///< Grids on each side of the one that just spans the values.

/// The step of the best centred grid. The lowest code has no opposite, so the extreme value takes
/// it.
float best_centred_step(Values values, float top) {
  const float middle = (top + 1) / 2;
  const float extreme = extreme_of(values);
  const double base_weight = root_mean_square(values);
  double least = 0;
  float best = 0;
  for (int trial = -kTries; trial <= kTries; ++trial) {
    const Fit fit(values, base_weight,
                  Grid::centred(-extreme / (middle + static_cast<float>(trial) / kTries), top),
                  middle);
    const double step = fit.wcc > 0 ? fit.wcx / fit.wcc : 0;
    if (fit.error(0, step) >= least) continue;
    least = fit.error(0, step);
    best = static_cast<float>(step);
  }
  return best;
}

/// The best grid of 16 codes whose origin is not above 0.
Grid best_shifted_grid(Values values) {
  constexpr float kTop = 15;
  const float lowest = std::min(std::ranges::min(values), 0.0F);
  const float range = std::ranges::max(values) - lowest;
  const double base_weight = root_mean_square(values);
  Grid best{lowest, range / kTop, kTop};
  double least = Fit(values, base_weight, best, 0).error(best.origin, best.step);
  for (int trial = -kTries; trial <= kTries; ++trial) {
    const Fit fit(values, base_weight,
                  {lowest, range / (kTop + static_cast<float>(trial) / kTries), kTop}, 0);
    const double determinant = fit.w * fit.wcc - fit.wc * fit.wc;
    if (!(determinant > 0)) continue;
    const double origin = std::min((fit.wcc * fit.wx - fit.wc * fit.wcx) / determinant, 0.0);
    const double step = (fit.wcx - origin * fit.wc) / fit.wcc;
    if (step < 0 || fit.error(origin, step) >= least) continue;
    least = fit.error(origin, step);
    best = {static_cast<float>(origin), static_cast<float>(step), kTop};
  }
  return best;
}

}  // namespace

Q8Block Q8Block::of(std::span<const float> values) {
  const float step = std::abs(extreme_of(values)) / 127;
  Q8Block block{to_fp16(step), {}};
  for (std::size_t i = 0; i < kValues && step >= 0x1p-126F; ++i)
    block.codes[i] = static_cast<int8_t>(std::lround(values[i] / step));
  return block;
}

float Q8Block::at(std::size_t i) const { return from_fp16(scale) * static_cast<float>(codes[i]); }

Q5Block Q5Block::of(std::span<const float> values) {
  Q5Block block{to_fp16(best_centred_step(values, 31)), {}, {}};
  const Grid grid = Grid::centred(from_fp16(block.scale), 31);
  for (std::size_t i = 0; i < kValues; ++i) {
    const unsigned code = grid.code_of(values[i]);
    nibble_of(i, 16).set(block.nibbles, code);
    fifth_bit_of(i).set(block.high_bits, code >> 4U);
  }
  return block;
}

float Q5Block::at(std::size_t i) const {
  const unsigned code = nibble_of(i, 16).in(nibbles) + 16 * fifth_bit_of(i).in(high_bits);
  return from_fp16(scale) * (static_cast<float>(code) - 16);
}

Q4KBlock Q4KBlock::of(std::span<const float> values) {
  std::array<float, 8> steps{};
  std::array<float, 8> depths{};
  for (std::size_t part = 0; part < 8; ++part) {
    const Grid grid = best_shifted_grid(values.subspan(32 * part, 32));
    steps[part] = grid.step;
    depths[part] = -grid.origin;
  }
  Q4KBlock block{
      to_fp16(std::ranges::max(steps) / 63), to_fp16(std::ranges::max(depths) / 63), {}, {}};
  // Stores a multiple of the scale, and returns what it comes to.
  const auto store = [&](std::size_t part, bool is_depth, float value, float unit) {
    const unsigned code = Grid{0, unit, 63}.code_of(value);
    const auto [low, high] = six_bits_of(part, is_depth);
    low.set(block.steps_and_depths, code);
    high.set(block.steps_and_depths, code >> 4U);
    return unit * static_cast<float>(code);
  };
  for (std::size_t part = 0; part < 8; ++part) {
    const Grid grid{-store(part, true, depths[part], from_fp16(block.depth_scale)),
                    store(part, false, steps[part], from_fp16(block.scale)), 15};
    for (std::size_t i = 32 * part; i < 32 * (part + 1); ++i)
      nibble_of(i, 32).set(block.nibbles, grid.code_of(values[i]));
  }
  return block;
}

float Q4KBlock::at(std::size_t i) const {
  const auto six_bits = [&](bool is_depth) {
    const auto [low, high] = six_bits_of(i / 32, is_depth);
    return static_cast<float>(low.in(steps_and_depths) + 16 * high.in(steps_and_depths));
  };
  return from_fp16(scale) * six_bits(false) * static_cast<float>(nibble_of(i, 32).in(nibbles)) -
         from_fp16(depth_scale) * six_bits(true);
}

Q6KBlock Q6KBlock::of(std::span<const float> values) {
  std::array<float, 16> wanted{};
  for (std::size_t part = 0; part < 16; ++part)
    wanted[part] = best_centred_step(values.subspan(16 * part, 16), 63);
  Q6KBlock block{{}, {}, {}, to_fp16(-extreme_of(wanted) / 128)};
  const float unit = from_fp16(block.scale);
  for (std::size_t part = 0; part < 16; ++part) {
    block.steps[part] =
        static_cast<int8_t>(static_cast<int>(Grid::centred(unit, 255).code_of(wanted[part])) - 128);
    const Grid grid = Grid::centred(unit * static_cast<float>(block.steps[part]), 63);
    for (std::size_t i = 16 * part; i < 16 * (part + 1); ++i) {
      const unsigned code = grid.code_of(values[i]);
      nibble_of(i, 64).set(block.nibbles, code);
      top_two_bits_of(i).set(block.high_bits, code >> 4U);
    }
  }
  return block;
}

float Q6KBlock::at(std::size_t i) const {
  const unsigned code = nibble_of(i, 64).in(nibbles) + 16 * top_two_bits_of(i).in(high_bits);
  return from_fp16(scale) * static_cast<float>(steps[i / 16]) * (static_cast<float>(code) - 32);
}

}  // namespace kiln::gguf
