#pragma once

#include "distributed/process_group.h"
#include "ops/communicator.h"

namespace kiln::distributed {

/// What the communicators for both kinds of device share.
class TeamCommunicator : public Communicator {
 public:
  explicit TeamCommunicator(ProcessGroup group) : group_(std::move(group)) {}

  [[nodiscard]] int rank() const final { return group_.rank(); }
  [[nodiscard]] int ranks() const final { return group_.ranks(); }

 protected:
  /// Throws unless the tensors have the sizes that `counts` gives, and one dtype.
  void check_parts(const Tensor& whole, const Tensor& own, const Counts& counts) const;

 private:
  ProcessGroup group_;
};

/// For tensors on the CPU: through MPI if the ranks met by it, and else by way of rank 0.
[[nodiscard]] std::shared_ptr<Communicator> make_host_communicator(const ProcessGroup& group);

}  // namespace kiln::distributed
