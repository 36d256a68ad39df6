#pragma once

#include <string_view>

namespace kiln::test {

/// The tuned kernels that each test of ops_test.cpp checks on Hopper. A line has the test's name,
/// and then OP=VARIANT:SHAPES for each kernel. A test that fails prints its new line.
inline constexpr std::string_view kTunedVariants = R"(
)";

}  // namespace kiln::test
