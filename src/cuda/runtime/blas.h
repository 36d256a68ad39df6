#pragma once

#include <cublasLt.h>

#include <map>

#include "cuda/backend.h"
#include "cuda/runtime/runtime.h"
#include "cuda/runtime/tuning.h"
#include "ops/gemm.h"
#include "ops/variant.h"

namespace kiln::cuda {

/// What cuBLASLt does to a product before it stores it, besides adding the Gemm's bias.
struct Epilogue {
  enum Kind : uint8_t {
    kNone,
    kGelu,          ///< Stores the value in `pre`, and its GELU in the output.
    kGeluBackward,  ///< Multiplies by gelu′(pre).
  };
  Kind kind = kNone;
  Tensor pre{};
};

/// Runs matmuls with cuBLASLt, and caches the descriptors and the algorithm for each shape.
class Blas {
 public:
  Blas(const std::string& device_name, const Options& options);
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  /// Returns false if cuBLASLt has no algorithm for this matmul. An op with several matmuls can
  /// pass the same `workspace` to all of them.
  bool multiply(Call& call, const Gemm& gemm, const Epilogue& epilogue = {}, Tensor workspace = {});
  [[nodiscard]] static Tensor take_workspace(Call& call);
  [[nodiscard]] bool supports(const Gemm& gemm) { return plan_for(gemm, {}) != nullptr; }

  /// Runs `work`, and picks the fastest of cuBLASLt's candidate algorithms for each shape that it
  /// multiplies. A shape that was never tuned uses the first candidate.
  void tune(const std::function<void()>& work);
  /// Runs `work` with the first candidate for every shape.
  void run_untuned(const std::function<void()>& work);
  [[nodiscard]] const Tuning& tuning() const { return tuning_; }

 private:
  enum class Mode : uint8_t { kFollowChoices, kTune, kIgnoreChoices };
  void run_in(Mode mode, const std::function<void()>& work);
  struct Plan;
  Plan* plan_for(const Gemm& gemm, const Epilogue& epilogue);

  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  std::map<std::string, std::unique_ptr<Plan>> plans_;
  Tuning tuning_;
  Mode mode_ = Mode::kFollowChoices;
};

}  // namespace kiln::cuda
