#pragma once

#include "ops/backend.h"
#include "reference.h"

namespace kiln::test {

/// The op's inputs, and zeros for its pure outputs.
Values values_of(Backend& backend, const Op& op);

/// Fails the test unless the outputs of an op that has run match.
void expect_outputs(Backend& backend, Op op, const Values& expected);

}  // namespace kiln::test
