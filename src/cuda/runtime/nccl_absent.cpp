// Stands in for nccl.cpp in a build without NCCL.

#include "core/check.h"
#include "cuda/runtime/nccl.h"

namespace kiln::cuda {

std::shared_ptr<Communicator> make_nccl_communicator(const std::shared_ptr<Backend>& /*backend*/,
                                                     const distributed::ProcessGroup& /*group*/) {
  reject("several GPUs need NCCL, and this kiln was built without it");
}

}  // namespace kiln::cuda
