#pragma once

#include "lab/compare.h"
#include "ops/backend.h"

namespace kiln::lab {

/// The op with host copies of its operands, all widened to fp32. Pure outputs start as zeros.
[[nodiscard]] Op host_copy(Backend& backend, Op op);

/// What the op should make of its present inputs: on a GPU by the CPU back end, and on the CPU by
/// the float64 references. Call it before the op runs.
[[nodiscard]] Op expected_of(Backend& backend, const Op& op);

/// Compares the outputs of an op that has run with those of a host op.
[[nodiscard]] Comparison compare_outputs(Backend& backend, Op op, Op expected,
                                         std::string_view variant);

/// Uploads those operands of a host op that the op writes, or only those that it also reads.
void upload_outputs(Backend& backend, Op op, Op host, bool only_updated = false);

/// Fills the op's pure outputs with NaN, or −1, so that an element left unwritten shows.
void poison_outputs(Backend& backend, Op op);

}  // namespace kiln::lab
