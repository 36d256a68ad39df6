#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <algorithm>

#include "cuda/runtime/gpu.h"
#include "kiln/error.h"
#include "kiln/node_launcher.h"
#include "ops/dropout.h"
#include "ops/executor.h"

namespace kiln::cuda {

using bf16 = __nv_bfloat16;

/// Calls `body` with a value of the C++ type for fp32 or bf16.
template <class Body>
auto dispatch(DType dtype, const Body& body) {
  return dtype == DType::kBF16 ? body(bf16{}) : body(float{});
}

enum class Start : uint8_t {
  kAfterPrevious,
  /// While the kernel before it drains (programmatic dependent launch). It must call
  /// `await_previous_kernel` before it touches what others write.
  kEarly,
  kAllAtOnce,  ///< After the previous, with all blocks together, so they may wait for each other.
};

__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets a next kernel that starts early do so now, and not only as this one drains.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// Releases the next kernel if this one is as small as in decoding, where the next one fetches
/// weights meanwhile.
__device__ inline void release_next_kernel_if_small() {
  if (gridDim.x <= 256) release_next_kernel();
}

struct Grid {
  int64_t blocks;
  int threads;
  int64_t shared_bytes = 0;
  Start start = Start::kAfterPrevious;
};

/// What a CUDA variant is given. On a dry call its launches do nothing.
class Launch {
 public:
  explicit Launch(Call& call) : call_(call), gpu_(dynamic_cast<Gpu&>(call.executor().backend())) {}

  [[nodiscard]] Call& call() const { return call_; }
  [[nodiscard]] Gpu& gpu() const { return gpu_; }
  [[nodiscard]] bool dry() const { return call_.dry(); }
  [[nodiscard]] cudaStream_t stream() const { return gpu_.stream(call_.stream()); }
  [[nodiscard]] int multiprocessors() const { return gpu_.properties().multiProcessorCount; }
  /// The most dynamic shared memory for one block, with room left for a reduction's own.
  [[nodiscard]] int64_t shared_limit() const { return gpu_.shared_bytes() - 1024; }
  [[nodiscard]] int block_size(int preferred) const { return call_.block_size(preferred); }

  template <class T>
  [[nodiscard]] T* scratch(int64_t count) const {
    return static_cast<T*>(call_.scratch({count * int64_t{sizeof(T)}}, DType::kU8).data());
  }

  template <class... Parameters>
  void operator()(void (*kernel)(Parameters...), const Grid& grid,
                  std::type_identity_t<Parameters>... arguments) const {
    if (dry()) return;
    const auto* symbol = reinterpret_cast<const void*>(kernel);
    cudaLaunchAttribute start{};
    if (grid.start == Start::kAllAtOnce) {
      start.id = cudaLaunchAttributeCooperative;
      start.val.cooperative = 1;
    } else if (grid.start == Start::kEarly && gpu_.starts_kernels_early() && can_wait(symbol)) {
      start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      start.val.programmaticStreamSerializationAllowed = 1;
    }
    const cudaLaunchConfig_t config{blocks_of(grid),
                                    static_cast<unsigned>(grid.threads),
                                    reserve_shared(symbol, grid),
                                    stream(),
                                    &start,
                                    start.id != cudaLaunchAttributeIgnore ? 1U : 0U};
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
  }

  /// Queues zeroing a tensor, if there is one.
  void zero(const Tensor& tensor) const {
    if (tensor && !dry())
      check(cudaMemsetAsync(tensor.data(), 0, tensor.bytes(), stream()), "zeroing");
  }

  /// Kernels can run side by side on a multiprocessor only if they split its memory alike.
  template <class... Parameters>
  void prefer_shared_memory(void (*kernel)(Parameters...)) const {
    if (dry()) return;
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                               cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "splitting on-chip memory");
  }

  /// Launches `kernel(id, live(), arguments...)`. A replayed graph calls `live` again.
  template <class Live, class... Parameters, class MakeLive>
  void node(void (*kernel)(unsigned, Live, Parameters...), const Grid& grid, const MakeLive& live,
            std::type_identity_t<Parameters>... arguments) const {
    if (dry()) return;
    const auto* symbol = reinterpret_cast<const void*>(kernel);
    NodeConfig config{nullptr,
                      stream(),
                      {blocks_of(grid), 1, 1},
                      {static_cast<unsigned>(grid.threads), 1, 1},
                      reserve_shared(symbol, grid)};
    check(cudaGetFuncBySymbol(&config.function, symbol), "finding a kernel");
    launch_node(
        kernel, config, [live](Live& value, Parameters&...) { value = live(); }, Live{},
        arguments...);
  }

  /// Launches `kernel(id, mask, arguments...)`, as a node only if there is dropout.
  template <class... Parameters>
  void masked(void (*kernel)(unsigned, DropoutMask, Parameters...), const Grid& grid,
              DropoutSite site, std::type_identity_t<Parameters>... arguments) const {
    if (site) {
      node(kernel, grid, [site] { return site.mask(); }, arguments...);
    } else {
      (*this)(kernel, grid, 0U, DropoutMask{}, arguments...);
    }
  }

 private:
  static unsigned blocks_of(const Grid& grid) {
    if (grid.blocks > INT32_MAX) throw Error("a kernel needs more than 2^31 blocks");
    return static_cast<unsigned>(grid.blocks);
  }

  [[nodiscard]] unsigned reserve_shared(const void* kernel, const Grid& grid) const {
    if (grid.shared_bytes < 32 << 10) return static_cast<unsigned>(grid.shared_bytes);
    const cudaFuncAttributes attributes = attributes_of(kernel);
    if (grid.shared_bytes + static_cast<int64_t>(attributes.sharedSizeBytes) > gpu_.shared_bytes())
      throw Error("a kernel needs more shared memory than this GPU has");
    // The default limit is 48 KiB, static shared memory included. It is only ever raised, since a
    // graph may hold an earlier launch that needs more than this one.
    if (grid.shared_bytes > attributes.maxDynamicSharedSizeBytes) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 static_cast<int>(grid.shared_bytes)),
            "reserving shared memory");
    }
    return static_cast<unsigned>(grid.shared_bytes);
  }

  static cudaFuncAttributes attributes_of(const void* kernel) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "reading a kernel's attributes");
    return attributes;
  }

  /// Code built for an older architecture has no `await_previous_kernel`, on whatever card it runs.
  static bool can_wait(const void* kernel) { return attributes_of(kernel).ptxVersion >= 90; }

  Call& call_;
  Gpu& gpu_;
};

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

/// The kernel's dynamic shared memory.
template <class T>
__device__ T* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

/// A pointer into shared memory, as the 32-bit address that PTX takes.
__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace kiln::cuda
