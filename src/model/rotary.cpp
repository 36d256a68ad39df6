#include "model/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace kiln {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

/// From 0 for a pair that keeps its frequency, to 1 for one that is slowed down by the whole
/// factor.
double share_scaled(const RopeConfig& rope, int64_t head_size, int64_t pair, double frequency) {
  const auto context = static_cast<double>(rope.original_context);
  if (rope.scaling == RopeScaling::kLlama3) {
    const double turns = context * frequency / kTurn;
    return std::clamp((rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns), 0.0, 1.0);
  }
  if (rope.scaling == RopeScaling::kLinear || rope.scaling == RopeScaling::kProportional) return 1;
  if (rope.scaling != RopeScaling::kYarn) return 0;

  // YaRN's ramp is straight in the pair's number, where llama3's is straight in its turns.
  const auto size = static_cast<double>(head_size);
  const auto pair_that_turns = [&](double turns) {
    return size / 2 * std::log(context / (turns * kTurn)) / std::log(rope.theta);
  };
  const double fast = pair_that_turns(rope.fast_turns);
  const double slow = pair_that_turns(rope.slow_turns);
  const double first = std::max(rope.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.truncate ? std::ceil(slow) : slow, size - 1);
  const double length = last == first ? 0.001 : last - first;
  return std::clamp((static_cast<double>(pair) - first) / length, 0.0, 1.0);
}

}  // namespace

std::vector<float> rope_frequencies(const RopeConfig& rope, int64_t head_size) {
  std::vector<float> frequencies;
  const int64_t turned = rope.turned(head_size);
  for (int64_t pair = 0; pair < turned / 2; ++pair) {
    // The models were trained with this power in fp32, and far positions magnify its last bit.
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(turned);
    const double plain = 1 / std::pow(static_cast<float>(rope.theta), exponent);
    const double scaled =
        std::lerp(plain, plain / rope.factor, share_scaled(rope, turned, pair, plain));
    frequencies.push_back(
        static_cast<float>(rope.divisors.empty() ? scaled : scaled / rope.divisors.at(pair)));
  }
  const auto moving = static_cast<int64_t>(rope.fraction * static_cast<double>(head_size)) / 2;
  std::fill(frequencies.begin() + moving, frequencies.end(), 0.0F);
  return frequencies;
}

}  // namespace kiln
