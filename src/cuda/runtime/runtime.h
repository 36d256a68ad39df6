#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>
#include <type_traits>

namespace kiln::cuda {

/// Throws an Error that says what was being done.
void check(cudaError_t status, std::string_view doing);
void check(CUresult status, std::string_view doing);

template <auto Destroy>
struct Destroyer {
  template <class T>
  void operator()(T* handle) const {
    Destroy(handle);
  }
};

/// Owns a handle of CUDA or of one of its libraries.
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;
[[nodiscard]] OwnedEvent make_event();

/// The driver's functions, looked up at first use, so that kiln starts with no driver installed.
struct Driver {
  decltype(&cuGetErrorString) error_string;
  decltype(&cuLaunchKernel) launch_kernel;
  decltype(&cuGraphCreate) create_graph;
  decltype(&cuGraphGetNodes) graph_nodes;
  decltype(&cuGraphNodeGetType) node_type;
  decltype(&cuGraphKernelNodeGetParams) kernel_node_params;
  decltype(&cuGraphExecKernelNodeSetParams) set_kernel_node_params;
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
};
[[nodiscard]] const Driver& driver();

}  // namespace kiln::cuda
