#include "core/check.h"
#include "cuda/runtime/cudnn.h"
#include "system/module.h"

namespace kiln::cuda {
namespace {

class AbsentCudnn final : public Cudnn {
 public:
  explicit AbsentCudnn(std::string reason) : reason_(std::move(reason)) {}

  [[nodiscard]] Support prepare(const Key& /*key*/) override { return {reason_}; }
  void execute(const Key& /*key*/, Pointers& /*pointers*/, void* /*workspace*/,
               cudaStream_t /*stream*/) override {
    fail("{}", reason_);
  }

 private:
  std::string reason_;
};

}  // namespace

std::unique_ptr<Cudnn> load_cudnn() {
  constexpr int kCudaMajor = CUDART_VERSION / 1000;
  const Module module("cudnn");
  if (!module.was_built())
    return std::make_unique<AbsentCudnn>("this kiln was built without cuDNN");
  if (!module.error().empty()) {
    return std::make_unique<AbsentCudnn>(
        fmt::format("cuDNN does not load ({}); for a kiln from pip, nvidia-cudnn-cu{} has it",
                    module.error(), kCudaMajor));
  }
  if (Cudnn* cudnn = module.entry_point<decltype(kiln_cudnn_module)>()())
    return std::unique_ptr<Cudnn>(cudnn);
  return std::make_unique<AbsentCudnn>(
      fmt::format("the cuDNN that is installed is not for CUDA {}", kCudaMajor));
}

}  // namespace kiln::cuda
