#pragma once

#include "cuda/runtime.h"
#include "ops/backend.h"

namespace kiln::cuda {

/// Captures what `work` queues on `stream`. Each replay first refreshes the kernels that went
/// through `launch_node`. If the capture fails, it throws and the stream stays usable.
[[nodiscard]] Replay record_graph(cudaStream_t stream, const std::function<void()>& work);

}  // namespace kiln::cuda
