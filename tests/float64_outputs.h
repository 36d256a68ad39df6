#pragma once

#include "lab/float64/reference.h"
#include "ops/backend.h"

namespace kiln::test {

using lab::float64::apply_in_float64;
using lab::float64::reference_for;
using lab::float64::Values;
using lab::float64::Vector;

/// The op's inputs, and zeros for its pure outputs.
Values values_of(Backend& backend, const Op& op);

/// Fails the test unless the outputs of an op that has run match.
void expect_outputs(Backend& backend, Op op, const Values& expected, std::string_view variant = {});

}  // namespace kiln::test
