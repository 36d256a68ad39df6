#include "cuda/runtime/graph.h"

#include <atomic>
#include <list>
#include <map>
#include <set>
#include <utility>

#include "core/check.h"
#include "kiln/node_launcher.h"

#if CUDART_VERSION < 13000  // CUDA 13 gave the plain names to these forms.
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#endif

namespace kiln::cuda {
namespace {

using OwnedGraph = Owned<cudaGraph_t, cudaGraphDestroy>;

/// A launch whose arguments change between replays.
struct LiveNode {
  LiveNode(CUfunction kernel, const std::vector<void*>& rest, std::function<void()> callback)
      : function(kernel), arguments{&id}, refresh(std::move(callback)) {
    // Ids start far from 0, which is what a direct launch of the same kernel is likely to pass.
    static std::atomic<unsigned> next_id{1U << 31U};
    id = next_id++;
    arguments.insert(arguments.end(), rest.begin(), rest.end());
  }
  LiveNode(const LiveNode&) = delete;
  LiveNode& operator=(const LiveNode&) = delete;

  unsigned id = 0;
  CUfunction function;
  std::vector<void*> arguments;
  std::function<void()> refresh;
  CUgraphNode node = nullptr;
  CUDA_KERNEL_NODE_PARAMS params{};
};

/// Returns the launches of the graph that this thread is capturing, or null outside a capture.
std::list<LiveNode>*& current_recording() {
  thread_local std::list<LiveNode>* nodes = nullptr;
  return nodes;
}

std::vector<CUgraphNode> kernel_nodes(CUgraph graph) {
  std::size_t count = 0;
  check(driver().graph_nodes(graph, nullptr, &count), "counting a graph's nodes");
  std::vector<CUgraphNode> nodes(count);
  check(driver().graph_nodes(graph, nodes.data(), &count), "listing a graph's nodes");
  std::erase_if(nodes, [](CUgraphNode node) {
    CUgraphNodeType type{};
    check(driver().node_type(node, &type), "reading a node's type");
    return type != CU_GRAPH_NODE_TYPE_KERNEL;
  });
  return nodes;
}

/// Finds each launch's graph node by its function and id. The other arguments cannot identify it:
/// two launches may have the same ones, and the padding in a functor is arbitrary. The walk uses
/// the driver's API, as the runtime's fails on kernels that another library registered.
void find_nodes(CUgraph graph, std::list<LiveNode>& launches) {
  if (launches.empty()) return;
  std::map<CUfunction, std::map<unsigned, LiveNode*>> wanted;
  for (LiveNode& launch : launches) wanted[launch.function][launch.id] = &launch;
  for (CUgraphNode node : kernel_nodes(graph)) {
    CUDA_KERNEL_NODE_PARAMS params{};
    check(driver().kernel_node_params(node, &params), "reading a kernel node");
    const auto by_id = wanted.find(params.func);
    if (by_id == wanted.end() || params.kernelParams == nullptr) continue;
    const auto found = by_id->second.find(*static_cast<const unsigned*>(params.kernelParams[0]));
    if (found == by_id->second.end()) continue;
    LiveNode& launch = *found->second;
    if (launch.node != nullptr) fail("two kernel nodes have the id {}", launch.id);
    launch.node = node;
    launch.params = params;
    launch.params.kernelParams = launch.arguments.data();
    launch.params.extra = nullptr;
  }
  for (const LiveNode& launch : launches) {
    if (launch.node == nullptr)
      fail("the kernel launched as node {} is not in the graph", launch.id);
  }
}

OwnedGraph capture(cudaStream_t stream, const std::function<void()>& work,
                   std::list<LiveNode>& launches) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting to record");
  std::list<LiveNode>* const outer = std::exchange(current_recording(), &launches);
  std::exception_ptr thrown;
  try {
    work();
  } catch (...) {
    thrown = std::current_exception();
  }
  current_recording() = outer;
  // Ending the capture, even a broken one, is what makes the stream usable again.
  cudaGraph_t raw = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &raw);
  OwnedGraph graph(raw);
  cudaGetLastError();
  if (thrown) std::rethrow_exception(thrown);
  check(status, "recording a graph, which cannot wait for the GPU or allocate with cudaMalloc");
  return graph;
}

struct Recorded {
  std::list<LiveNode> launches;
  OwnedGraph graph;  ///< It is kept because updates to the executable graph refer to its nodes.
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable;
};

}  // namespace

Replay record_graph(cudaStream_t stream, const std::function<void()>& work) {
  const auto recorded = std::make_shared<Recorded>();
  recorded->graph = capture(stream, work, recorded->launches);
  find_nodes(recorded->graph.get(), recorded->launches);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, recorded->graph.get(),
                             cudaGraphInstantiateFlagUseNodePriority),
        "instantiating a graph");
  recorded->executable.reset(executable);
  return [recorded, stream] {
    for (const LiveNode& launch : recorded->launches) {
      launch.refresh();
      check(
          driver().set_kernel_node_params(recorded->executable.get(), launch.node, &launch.params),
          "refreshing a kernel node");
    }
    check(cudaGraphLaunch(recorded->executable.get(), stream), "replaying a graph");
  };
}

bool is_recording(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(stream, &status), "asking whether a stream is recording");
  return status != cudaStreamCaptureStatusNone;
}

void record_child_graph(cudaStream_t stream, const std::function<void(cudaGraph_t)>& fill) {
  cudaGraph_t child = nullptr;
  check(cudaGraphCreate(&child, 0), "creating a graph");
  const OwnedGraph owner(child);
  fill(child);
  cudaStreamCaptureStatus status{};
  cudaGraph_t parent = nullptr;
  const cudaGraphNode_t* before = nullptr;
  std::size_t count = 0;
  cudaGraphNode_t node = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &parent, &before, nullptr, &count),
        "reading a recording");
  check(cudaGraphAddChildGraphNode(&node, parent, before, count, child), "adding to a recording");
  check(cudaStreamUpdateCaptureDependencies(stream, &node, nullptr, 1,
                                            cudaStreamSetCaptureDependencies),
        "adding to a recording");
}

void launch_refreshed_node(const NodeConfig& config, const std::vector<void*>& arguments,
                           const std::function<void()>& refresh) {
  if (config.function == nullptr) reject("launch_node needs the kernel's CUfunction");
  const bool recording = is_recording(config.stream);
  if (recording && current_recording() == nullptr) {
    fail("launch_node in a capture that Device::record did not start: nothing would refresh it");
  }
  std::list<LiveNode> plain;
  LiveNode& launch =
      (recording ? *current_recording() : plain).emplace_back(config.function, arguments, refresh);
  if (!recording) launch.refresh();
  const auto& [grid, block] = std::tie(config.grid, config.block);
  check(driver().launch_kernel(config.function, grid[0], grid[1], grid[2], block[0], block[1],
                               block[2], config.shared_bytes, config.stream,
                               launch.arguments.data(), nullptr),
        "launching a kernel");
}

}  // namespace kiln::cuda
