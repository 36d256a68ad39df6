// Stands in for nccl.cpp in a build without NCCL or without CUDA.

#include "core/check.h"
#include "cuda/runtime/nccl.h"

namespace kiln::cuda {

std::shared_ptr<Communicator> make_communicator(const std::shared_ptr<Backend>& /*backend*/,
                                                const distributed::ProcessGroup& group) {
  reject("{} GPUs need NCCL, and this kiln was built without it", group.ranks());
}

void choose_gpu(int /*local_rank*/) {}

}  // namespace kiln::cuda
