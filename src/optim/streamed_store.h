#pragma once

#include "distributed/process_group.h"
#include "optim/late_update.h"

namespace kiln {

/// A slot's size must be a multiple of this, so that the ranks' shares of a frozen block are equal,
/// also when it is quantised.
[[nodiscard]] int64_t slot_granule(int ranks);

/// Spreads the blocks' matrices over `shards`, as FSDP does. If that is one rank, it keeps them in
/// host memory. Those that train are in the optimizer's shares, with their gradients. `placed` is
/// the table that `buffers` follow. It only allocates, and there may be no `late` update.
[[nodiscard]] std::shared_ptr<WeightStore> streamed_store(
    const Compute& compute, const Executor& executor, const distributed::ProcessGroup& shards,
    const ParameterTable& placed, const Weights::Buffers& buffers, const Optimizer& optimizer,
    LateUpdate* late);

}  // namespace kiln
