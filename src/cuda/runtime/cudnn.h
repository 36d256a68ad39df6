#pragma once

#include <cuda_runtime_api.h>

#include <compare>
#include <memory>
#include <string>
#include <unordered_map>

#include "kiln/tensor.h"

namespace kiln::cuda {

/// cuDNN's flash attention. It is a module of its own, since kiln's kernels can do without it.
class Cudnn {
 public:
  /// The last adds up dQ with atomics, so its bits differ from run to run.
  enum class Pass : std::uint8_t { kInference, kTraining, kBackward, kAtomicBackward };

  /// All that a plan depends on. Looking one up builds no graph.
  struct Key {
    std::int64_t batch, seq, heads, kv_heads, head_size, window;
    DType dtype;
    Pass pass;
    float dropout;
    auto operator<=>(const Key&) const = default;
  };

  /// The tensors' UIDs.
  enum Uid : std::uint8_t { kQ = 1, kK, kV, kY, kLse, kDy, kDq, kDk, kDv, kSeed, kOffset };
  using Pointers = std::unordered_map<std::int64_t, void*>;

  struct Support {
    std::string refusal;  ///< Why there is no plan; empty if there is one.
    std::int64_t workspace_bytes = 0;
  };

  virtual ~Cudnn() = default;

  /// Builds the plan at first use.
  [[nodiscard]] virtual Support prepare(const Key& key) = 0;
  virtual void execute(const Key& key, Pointers& pointers, void* workspace,
                       cudaStream_t stream) = 0;
};

/// If cuDNN is missing or does not fit, the result refuses each plan with that reason.
[[nodiscard]] std::unique_ptr<Cudnn> load_cudnn();

}  // namespace kiln::cuda

/// The entry point of libkiln_cudnn.so. The caller owns the result, which is null if the cuDNN that
/// was loaded is for another major version of CUDA.
extern "C" kiln::cuda::Cudnn* kiln_cudnn_module();
