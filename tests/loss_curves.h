#pragma once

#include <string_view>

namespace kiln::test {

/// A line has a family, a precision, and the loss after 5, 10, 15 and 20 steps. The CPU made the
/// lines for fp32, and Hopper the others. A test that fails prints the line that it found.
inline constexpr std::string_view kLossCurves = R"(
gemma3 fp32 5.3607 3.9313 2.7109 1.4714
gemma4 fp32 5.3662 3.8814 2.7863 1.3517
gemma4_unified fp32 5.3662 3.8814 2.7863 1.3517
gpt2 fp32 5.9092 5.3047 4.6110 3.9212
granite fp32 5.7852 5.0575 4.3052 3.4981
llama fp32 5.7852 5.0575 4.3052 3.4981
mistral fp32 5.7852 5.0575 4.3052 3.4981
olmo3 fp32 6.3116 5.7315 5.4028 4.8621
phi3 fp32 5.7771 5.0853 4.4616 3.7313
qwen2 fp32 5.8467 5.0668 4.4049 3.4072
qwen3 fp32 5.4868 4.6174 3.7259 2.7918
qwen3_5 fp32 4.4265 2.5405 1.6215 0.8937
smollm3 fp32 5.8169 5.0758 4.3624 3.5035
)";

}  // namespace kiln::test
