#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "distributed/launch.h"

namespace kiln::distributed {

class ControlPlane;
class Mpi;

/// The ranks of a run, as the host sees them. Copies are the same team. All ranks must make the
/// same calls in the same order, and none of those fails for a lost rank: the process ends instead.
class ProcessGroup {
 public:
  /// One process, for which every call returns at once.
  ProcessGroup() = default;
  /// Waits for all ranks, and gives this one its part of the machine's cores. See `meet`.
  explicit ProcessGroup(const Launch& launch);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  /// Only the leader logs and writes.
  [[nodiscard]] bool is_root() const { return rank_ == 0; }
  [[nodiscard]] int local_rank() const { return local_rank_; }
  /// On this machine.
  [[nodiscard]] int local_ranks() const { return local_ranks_; }

  /// Each rank's message, by rank.
  [[nodiscard]] std::vector<std::string> share(const std::string& message) const;

  template <class T>
    requires std::is_trivially_copyable_v<T>
  [[nodiscard]] std::vector<T> gather(const T& value) const {
    std::vector<T> values;
    for (const std::string& bytes : share(std::string(bytes_of_value(value)))) {
      check_size(bytes, sizeof(T));
      T theirs;
      std::memcpy(static_cast<void*>(&theirs), bytes.data(), sizeof(T));
      values.push_back(theirs);
    }
    return values;
  }

  /// In the order of the ranks, so all get the same bits.
  template <class T>
  [[nodiscard]] T sum(T value) const {
    T total{};
    for (const T& part : gather(value)) total += part;
    return total;
  }

  /// Runs `work`, which must not use the team. If it throws on any rank, this throws on all.
  void all_or_throw(const std::function<void()>& work) const;

  /// Names and values.
  using Metadata = std::vector<std::pair<std::string, std::string>>;
  /// Rejects the first that differs between ranks, or that some lack.
  void require_same(const Metadata& facts) const;

  /// Ends a run that went well.
  void leave() const;
  /// Reports the reason, and ends all ranks' processes with this status. Only for several ranks.
  [[noreturn]] void abort(int status, const std::string& reason) const;

  /// Null if alone.
  [[nodiscard]] ControlPlane* channel() const { return channel_.get(); }
  /// Null unless the ranks met through MPI.
  [[nodiscard]] Mpi* mpi() const { return mpi_; }

 private:
  static void check_size(const std::string& message, std::size_t bytes);

  int rank_ = 0, ranks_ = 1, local_rank_ = 0, local_ranks_ = 1;
  std::shared_ptr<ControlPlane> channel_;
  Mpi* mpi_ = nullptr;
};

}  // namespace kiln::distributed
