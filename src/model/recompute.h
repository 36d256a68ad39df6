#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace kiln {

/// What the backward pass computes again instead of keeping. Each level includes those before it.
/// The same ops run on the same inputs, so no bit of the result changes.
enum class Recompute : std::uint8_t {
  kNone,    ///< A block of GPT-2 keeps 16 values for each token and channel.
  kNorms,   ///< 14: the norms' outputs go.
  kMlp,     ///< 6: the MLP's hidden layer goes.
  kLinear,  ///< 2: the input stays, and the result of attention, the dearest op in a long row.
  kBlock,   ///< 1: only the block's input stays.
};

/// By level, as --recompute spells them.
inline constexpr std::array<std::string_view, 5> kRecomputeNames{"none", "norms", "mlp", "linear",
                                                                 "block"};

}  // namespace kiln
