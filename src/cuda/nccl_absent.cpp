// Stands in for nccl.cpp in a build without NCCL or without CUDA.

#include "core/check.h"
#include "cuda/nccl.h"

namespace kiln::cuda {

std::shared_ptr<Communicator> make_communicator(const std::shared_ptr<Backend>& /*backend*/,
                                                const dist::Team& team) {
  reject("{} GPUs need NCCL, and this kiln was built without it", team.ranks());
}

void choose_gpu(int /*local_rank*/) {}

}  // namespace kiln::cuda
