#pragma once

#include <cuda_runtime_api.h>

#include <compare>
#include <memory>
#include <string>
#include <unordered_map>

#include "kiln/tensor.h"

namespace kiln::cuda {

/// cuDNN's flash attention. Only cudnn.cpp sees cudnn-frontend, which is slow to compile.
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

  Cudnn();
  Cudnn(const Cudnn&) = delete;
  Cudnn& operator=(const Cudnn&) = delete;
  ~Cudnn();

  /// Builds the plan at first use.
  [[nodiscard]] Support prepare(const Key& key);
  void execute(const Key& key, Pointers& pointers, void* workspace, cudaStream_t stream);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kiln::cuda
