#pragma once

#include "cuda/runtime/runtime.h"
#include "kiln/node_launcher.h"
#include "ops/backend.h"

namespace kiln::cuda {

/// Captures what `work` queues on `stream`. Each replay first updates the arguments of the kernels
/// that were launched with `launch_node`. If the capture fails, it throws and the stream stays
/// usable.
[[nodiscard]] Replay record_graph(cudaStream_t stream, const std::function<void()>& work);

[[nodiscard]] bool is_recording(cudaStream_t stream);

/// Lets `fill` build a graph, and appends that to what the stream is recording.
void record_child_graph(cudaStream_t stream, const std::function<void(cudaGraph_t)>& fill);

/// Implements `detail::launch_node`.
void launch_refreshed_node(const NodeConfig& config, const std::vector<void*>& arguments,
                           const std::function<void()>& refresh);

}  // namespace kiln::cuda
