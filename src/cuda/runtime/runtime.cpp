#include "cuda/runtime/runtime.h"

#include "core/check.h"

namespace kiln::cuda {
namespace {

template <class Function>
void look_up(Function*& function, const char* name) {
  // The signatures that Driver names have not changed since this version.
  constexpr unsigned kApiVersion = 12000;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kApiVersion, cudaEnableDefault), name);
  if (address == nullptr) fail("the CUDA driver has no {}", name);
  function = reinterpret_cast<Function*>(address);
}

}  // namespace

void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // This clears the error, which the next launch would report again.
  fail("CUDA, {}: {}", doing, cudaGetErrorString(status));
}

void check(CUresult status, std::string_view doing) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().error_string(status, &text);
  fail("CUDA, {}: {}", doing, text != nullptr ? text : "unknown error");
}

OwnedEvent make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "creating an event");
  return OwnedEvent(event);
}

const Driver& driver() {
  static const Driver loaded = [] {
    Driver d{};
    look_up(d.error_string, "cuGetErrorString");
    look_up(d.launch_kernel, "cuLaunchKernel");
    look_up(d.create_graph, "cuGraphCreate");
    look_up(d.graph_nodes, "cuGraphGetNodes");
    look_up(d.node_type, "cuGraphNodeGetType");
    look_up(d.kernel_node_params, "cuGraphKernelNodeGetParams");
    look_up(d.set_kernel_node_params, "cuGraphExecKernelNodeSetParams");
    look_up(d.encode_tensor_map, "cuTensorMapEncodeTiled");
    return d;
  }();
  return loaded;
}

}  // namespace kiln::cuda
