#include "distributed/process_group.h"

#include <algorithm>

#include "core/check.h"
#include "core/parse.h"
#include "distributed/control_plane.h"
#include "distributed/cores.h"
#include "system/log.h"

namespace kiln::distributed {
namespace {

/// Each text follows a line with its size.
std::string packed(const std::vector<std::string>& texts) {
  std::string all;
  for (const std::string& text : texts) all.append(std::to_string(text.size()) + "\n").append(text);
  return all;
}

std::vector<std::string> unpacked(std::string_view all) {
  std::vector<std::string> texts;
  while (!all.empty()) {
    const std::size_t size = parse_exactly<std::size_t>(take_line(all)).value_or(0);
    all.remove_prefix(texts.emplace_back(all.substr(0, size)).size());
  }
  return texts;
}

/// In names and values that alternate.
std::string value_of(const std::string& name, const std::vector<std::string>& facts) {
  for (std::size_t i = 0; i + 1 < facts.size(); i += 2) {
    if (facts[i] == name) return facts[i + 1];
  }
  return "none";
}

}  // namespace

ProcessGroup::ProcessGroup(const Launch& launch) : ranks_(launch.ranks) {
  if (ranks_ == 1) return;
  undo_default_binding();
  Rendezvous meeting = rendezvous(launch);
  rank_ = meeting.rank;
  mpi_ = meeting.mpi;
  channel_ = std::make_shared<ControlPlane>(launch, std::move(meeting));
  if (!is_root()) silence_log();

  const std::vector<std::string> machines = share(machine_name());
  const auto here = [&](int end) {
    return static_cast<int>(std::count(machines.begin(), machines.begin() + end, machines[rank_]));
  };
  local_rank_ = launch.local_rank.value_or(here(rank_));
  local_ranks_ = here(ranks_);
  const std::vector<std::string> cores = share(machines[rank_] + allowed_cores());
  split_cores_among(static_cast<int>(std::count(cores.begin(), cores.end(), cores[rank_])));
}

std::vector<std::string> ProcessGroup::share(const std::string& message) const {
  if (!channel_) return {message};
  return unpacked(channel_->exchange(message, [](const std::vector<std::string>& messages) {
    return std::vector(messages.size(), packed(messages));
  }));
}

void ProcessGroup::check_size(const std::string& message, std::size_t bytes) {
  if (message.size() != bytes) fail("the ranks are out of step: do all run the same kiln?");
}

void ProcessGroup::all_or_throw(const std::function<void()>& work) const {
  if (!channel_) {
    work();
    return;
  }
  std::string outcome;  // The status, and then the reason.
  try {
    work();
  } catch (const std::exception& error) {
    outcome = static_cast<char>(status_for(error)) + std::string(error.what());
  }
  const std::vector<std::string> outcomes = share(outcome);
  for (int rank = 0; rank < ranks_; ++rank) {
    if (outcomes[rank].empty()) continue;
    const std::string reason =
        (rank == 0 ? "" : fmt::format("rank {}: ", rank)) + outcomes[rank].substr(1);
    throw_for(outcomes[rank][0], reason);
  }
}

void ProcessGroup::require_same(const Metadata& facts) const {
  std::vector<std::string> flat;
  for (const auto& [name, value] : facts) flat.insert(flat.end(), {name, value});
  const std::vector<std::string> all = share(packed(flat));
  const std::vector<std::string> leaders = unpacked(all[0]);
  for (int rank = 1; rank < ranks_; ++rank) {
    const std::vector<std::string> theirs = unpacked(all[rank]);
    for (const std::vector<std::string>* names : {&leaders, &theirs}) {
      for (std::size_t i = 0; i < names->size(); i += 2) {
        const std::string& name = (*names)[i];
        if (value_of(name, leaders) == value_of(name, theirs)) continue;
        reject("the ranks disagree on {}: rank 0 has {}, and rank {} has {}", name,
               value_of(name, leaders), rank, value_of(name, theirs));
      }
    }
  }
}

void ProcessGroup::leave() const {
  if (channel_) channel_->leave();
  if (mpi_ != nullptr) mpi_->finalize();
}

void ProcessGroup::abort(int status, const std::string& reason) const {
  channel_->abort(status, reason);
}

}  // namespace kiln::distributed
