// The only file that sees MPI. A call that fails ends the whole job, by MPI's default.

#include <mpi.h>

#include <numeric>

#include "distributed/transport.h"

namespace kiln::distributed {
namespace {

class World final : public Mpi {
 public:
  World() {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
  }

  void reduce_scatter(const float* whole, float* own, const std::vector<int>& counts) override {
    float unused = 0;  // MPI wants an address even for no elements.
    MPI_Reduce_scatter(whole, counts[rank_] > 0 ? own : &unused, counts.data(), MPI_FLOAT, MPI_SUM,
                       MPI_COMM_WORLD);
  }

  void all_gather(const char* own, char* whole, const std::vector<int>& counts) override {
    std::vector<int> starts(counts.size());
    std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
    MPI_Allgatherv(own, counts[rank_], MPI_BYTE, whole, counts.data(), starts.data(), MPI_BYTE,
                   MPI_COMM_WORLD);
  }

  [[nodiscard]] int ranks() const override { return ranks_; }
  void finalize() override { MPI_Finalize(); }

 private:
  int rank_ = 0;
  int ranks_ = 0;
};

}  // namespace
}  // namespace kiln::distributed

kiln::distributed::Mpi* kiln_mpi_module() {
  static kiln::distributed::World world;
  return &world;
}
