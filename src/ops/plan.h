#pragma once

#include "ops/communicator.h"
#include "ops/executor.h"

namespace kiln {

/// How the CPU keeps a model's matrices for generation, which is as fast as they can be read.
enum class MatrixStorage : uint8_t {
  kWorkingPrecision,
  kAsStored,  ///< In bf16 if the model's file has them so, which changes no bit of the results.
  kBf16,
};

/// Where and how to compute.
struct Compute {
  std::shared_ptr<Backend> backend;
  DType dtype = DType::kF32;
  ExecutorOptions options{};
  bool fp8 = false;  ///< The blocks' matmuls train in FP8. All else stays in `dtype`.
  std::shared_ptr<Communicator> communicator{};  ///< Null for a process that is alone.
  MatrixStorage matrices = MatrixStorage::kWorkingPrecision;

  [[nodiscard]] int rank() const { return communicator ? communicator->rank() : 0; }
  [[nodiscard]] int ranks() const { return communicator ? communicator->ranks() : 1; }
  [[nodiscard]] std::string_view precision() const { return fp8 ? "fp8" : to_string(dtype); }
};

/// The bytes that `work` takes from its executor at the peak, found by a dry run.
[[nodiscard]] int64_t plan_bytes(const Compute& compute,
                                 const std::function<void(Executor&)>& work);

/// The most that a plan may take: free memory, less what libraries and graphs will still need.
[[nodiscard]] int64_t usable_bytes(const Backend& backend);

/// "needs …, and … is free on …"
[[nodiscard]] std::string describe_shortfall(const Backend& backend, int64_t needed);

/// An executor on one allocation of a planned size.
class Workspace {
 public:
  /// Rejects a size that does not fit, before it allocates.
  Workspace(const Compute& compute, int64_t bytes);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  [[nodiscard]] Executor& executor() { return executor_; }

 private:
  std::shared_ptr<Backend> backend_;
  Arena arena_;
  Executor executor_;
};

}  // namespace kiln
