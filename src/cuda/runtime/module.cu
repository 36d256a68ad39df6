// The entry point of libkiln_cuda.so.

#include "core/check.h"
#include "cuda/module.h"
#include "cuda/runtime/gpu.h"
#include "cuda/runtime/graph.h"
#include "cuda/runtime/nccl.h"
#include "cuda/runtime/nvml.h"

namespace kiln::cuda {
namespace {

/// It is compiled for the same cards as all portable kernels, so it shows whether those can run.
__global__ void empty_kernel() {}

std::unique_ptr<Backend> make_gpu(const Options& options) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, empty_kernel);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
    reject("no usable GPU: this kiln was built for other cards; {}", kBuildHere);
  }
  check(status, "starting the GPU");
  return std::make_unique<Gpu>(options);
}

void set_device(int local_rank) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "counting GPUs");
  check(cudaSetDevice(local_rank % count), "choosing a GPU");
}

constexpr ModuleFunctions kFunctions{.describe_load = read_load_from_nvml,
                                     .make_backend = make_gpu,
                                     .choose_gpu = set_device,
                                     .make_communicator = make_nccl_communicator,
                                     .launch_node = launch_refreshed_node};

}  // namespace
}  // namespace kiln::cuda

const kiln::cuda::ModuleFunctions* kiln_cuda_module() { return &kiln::cuda::kFunctions; }
