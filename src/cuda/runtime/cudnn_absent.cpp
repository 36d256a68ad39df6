// Stands in for cudnn.cpp in a build without cuDNN.

#include "core/check.h"
#include "cuda/runtime/cudnn.h"

namespace kiln::cuda {

struct Cudnn::State {
  std::string refusal = "this kiln was built without cuDNN";
};

Cudnn::Cudnn() : state_(std::make_unique<State>()) {}
Cudnn::~Cudnn() = default;

Cudnn::Support Cudnn::prepare(const Key& /*key*/) { return {state_->refusal}; }

void Cudnn::execute(const Key& /*key*/, Pointers& /*pointers*/, void* /*workspace*/,
                    cudaStream_t /*stream*/) {
  fail("{}", state_->refusal);
}

}  // namespace kiln::cuda
