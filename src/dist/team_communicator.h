#pragma once

#include "dist/team.h"
#include "ops/communicator.h"

namespace kiln::dist {

/// What the communicators for both kinds of device share.
class TeamCommunicator : public Communicator {
 public:
  explicit TeamCommunicator(Team team) : team_(std::move(team)) {}

  [[nodiscard]] int rank() const final { return team_.rank(); }
  [[nodiscard]] int ranks() const final { return team_.ranks(); }

 protected:
  /// Throws unless the tensors have the sizes that `counts` gives, and one dtype.
  void check_parts(const Tensor& whole, const Tensor& own, const Counts& counts) const;

 private:
  Team team_;
};

/// For tensors on the CPU: through MPI if the ranks met by it, and else by way of rank 0.
[[nodiscard]] std::shared_ptr<Communicator> make_host_communicator(const Team& team);

}  // namespace kiln::dist
