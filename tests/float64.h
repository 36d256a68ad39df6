#pragma once

// Each op as plain float64 loops, sharing no arithmetic with either back end.

#include <map>

#include "lab/compare.h"
#include "ops/backend.h"

namespace kiln::test {

using Vector = std::vector<double>;
/// By operand name. An operand that is absent is empty, and the members of a list are joined.
using Values = std::map<std::string_view, Vector>;

/// The op's inputs, and zeros for its pure outputs.
Values values_of(Backend& backend, const Op& op);

/// Fills in the outputs. Only sizes and settings are taken from `op`. Attention uses
/// values["mask"] in place of its own, if there is one.
void apply_in_float64(const Op& op, Values& values);

/// Fails the test unless the outputs of an op that has run match.
void expect_outputs(Backend& backend, Op op, const Values& expected);

}  // namespace kiln::test
