#pragma once

#include <vector>

namespace kiln::distributed {

/// Moves host memory between all ranks, and returns when it has. `counts` has each rank's part.
class Transport {
 public:
  virtual ~Transport() = default;

  /// As Communicator's.
  virtual void reduce_scatter(const float* whole, float* own, const std::vector<int>& counts) = 0;
  virtual void all_gather(const char* own, char* whole, const std::vector<int>& counts) = 0;
};

/// MPI's world. It lives in a module of its own, so that only a run under mpirun loads MPI.
class Mpi : public Transport {
 public:
  [[nodiscard]] virtual int ranks() const = 0;
  /// Waits for all ranks, so it is only for a run that ends well.
  virtual void finalize() = 0;
};

}  // namespace kiln::distributed

/// The module's entry, which initialises MPI.
extern "C" kiln::distributed::Mpi* kiln_start_mpi();
