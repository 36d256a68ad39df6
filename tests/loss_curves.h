#pragma once

#include <string_view>

namespace kiln::test {

/// A line has a family, a precision, and the loss after 5, 10, 15 and 20 steps. The CPU made the
/// lines for fp32, and Hopper the others. A test that fails prints the line that it found.
inline constexpr std::string_view kLossCurves = R"(
gemma3 fp32 5.7246 5.2809 4.9043 4.2472
gemma4 fp32 5.7377 5.3875 5.0446 4.4972
gemma4_unified fp32 5.7377 5.3875 5.0446 4.4972
gpt2 fp32 5.2540 4.7019 4.1727 3.5361
granite fp32 5.0924 4.5496 3.8150 2.9401
llama fp32 5.0924 4.5496 3.8150 2.9401
mistral fp32 5.0924 4.5496 3.8150 2.9401
olmo3 fp32 5.8528 5.7889 5.7899 5.7560
phi3 fp32 5.1079 4.4466 3.7868 2.9105
qwen2 fp32 5.2685 4.4044 3.8491 2.8925
qwen3 fp32 5.1170 4.2574 3.6164 2.7543
qwen3_5 fp32 4.6989 3.7696 3.2060 2.5366
smollm3 fp32 5.0911 4.5574 3.8159 2.9338
)";

}  // namespace kiln::test
