#pragma once

#include <bit>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "distributed/launch.h"

namespace kiln::distributed {

class ControlPlane;
class Mpi;
class Transport;

/// The ranks of a run, with collectives for small values on the host. Copies refer to the same
/// group. All ranks must make the same calls in the same order. If a rank is lost, no call throws:
/// the watchdog ends the process instead.
class ProcessGroup {
 public:
  /// Makes a group of one process, in which every call returns at once.
  ProcessGroup() = default;
  /// Waits for all ranks, and gives this one its part of the machine's cores. See `rendezvous`.
  explicit ProcessGroup(const Launch& launch);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  /// Only the root, rank 0, logs and writes files.
  [[nodiscard]] bool is_root() const { return rank_ == 0; }
  [[nodiscard]] int local_rank() const { return local_rank_; }
  /// Returns the number of ranks on this machine.
  [[nodiscard]] int local_ranks() const { return local_ranks_; }

  /// An all-gather of strings: every rank gets every rank's message, in the order of the ranks.
  [[nodiscard]] std::vector<std::string> share(const std::string& message) const;

  template <class T>
    requires std::is_trivially_copyable_v<T>
  [[nodiscard]] std::vector<T> gather(const T& value) const {
    std::vector<std::array<char, sizeof(T)>> all(ranks_);
    all_gather(bytes_of_value(value), all.data(), std::vector<int>(ranks_, sizeof(T)));
    std::vector<T> values;
    values.reserve(all.size());
    for (const auto& bytes : all) values.push_back(std::bit_cast<T>(bytes));
    return values;
  }

  /// An all-reduce. It adds in the order of the ranks, so that all get the same bits.
  template <class T>
  [[nodiscard]] T sum(T value) const {
    T total{};
    for (const T& part : gather(value)) total += part;
    return total;
  }

  /// Runs `work`, which must not call the process group. If it throws on any rank, this throws on
  /// all.
  void all_or_throw(const std::function<void()>& work) const;

  // Some work needs all ranks, though only some have a reason to do it. Those call `ask_for_help`,
  // at which each rank that waits in another call of the group runs its helper, and then waits on.

  /// All ranks must set one at the same point, and later an empty one.
  void set_helper(std::function<void()> helper) const { *helper_ = std::move(helper); }
  void ask_for_help() const { std::ignore = any_asks(true); }

  /// Pairs of a name and a value.
  using Metadata = std::vector<std::pair<std::string, std::string>>;
  /// Rejects, on all ranks, the first entry whose value differs between ranks or that some rank
  /// lacks.
  void require_same(const Metadata& metadata) const;

  /// Waits for all ranks and shuts the group down, at the end of a run that succeeded.
  void leave() const;
  /// Reports the reason, and ends all ranks' processes with this status. The group must have
  /// several ranks.
  [[noreturn]] void abort(int status, const std::string& reason) const;

  /// What carries tensors between CPUs: MPI if the rendezvous went through it, and otherwise TCP.
  /// The group must have several ranks.
  [[nodiscard]] Transport& transport() const;

 private:
  [[nodiscard]] bool any_asks(bool asks) const;
  void all_gather(std::span<const char> own, void* whole, const std::vector<int>& sizes) const;

  int rank_ = 0, ranks_ = 1, local_rank_ = 0, local_ranks_ = 1;
  std::shared_ptr<ControlPlane> control_plane_;
  std::shared_ptr<Transport> mesh_;
  Mpi* mpi_ = nullptr;
  std::shared_ptr<std::function<void()>> helper_ = std::make_shared<std::function<void()>>();
};

}  // namespace kiln::distributed
