#pragma once

#include <vector>

namespace kiln::distributed {

/// Blocking collectives on host memory. `counts` has the size of each rank's part.
class Transport {
 public:
  virtual ~Transport() = default;

  /// These do what the functions of the same names in `Communicator` do.
  virtual void reduce_scatter(const float* whole, float* own, const std::vector<int>& counts) = 0;
  virtual void all_gather(const char* own, char* whole, const std::vector<int>& counts) = 0;
};

/// Collectives on MPI_COMM_WORLD. The implementation is in a shared library of its own, so that
/// only a run under mpirun loads MPI.
class Mpi : public Transport {
 public:
  [[nodiscard]] virtual int ranks() const = 0;
  /// Waits for all ranks, so it is only for a run that ends well.
  virtual void finalize() = 0;
};

}  // namespace kiln::distributed

/// That library's entry point, which initialises MPI.
extern "C" kiln::distributed::Mpi* kiln_mpi_module();
