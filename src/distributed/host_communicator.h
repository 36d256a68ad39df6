#pragma once

#include "distributed/process_group.h"
#include "ops/communicator.h"

namespace kiln::distributed {

/// The common base of the CPU's communicator and NCCL's, which takes its ranks from a process
/// group.
class GroupCommunicator : public Communicator {
 public:
  explicit GroupCommunicator(ProcessGroup group) : group_(std::move(group)) {}

  [[nodiscard]] int rank() const final { return group_.rank(); }
  [[nodiscard]] int ranks() const final { return group_.ranks(); }

 protected:
  /// Throws unless the tensors have the sizes that `counts` gives, and one dtype.
  void check_parts(const Tensor& whole, const Tensor& own, const Counts& counts) const;

 private:
  ProcessGroup group_;
};

/// Makes a communicator for tensors on the CPU.
[[nodiscard]] std::shared_ptr<Communicator> make_host_communicator(const ProcessGroup& group);

}  // namespace kiln::distributed
