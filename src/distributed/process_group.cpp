#include "distributed/process_group.h"

#include <algorithm>
#include <asio/ip/host_name.hpp>
#include <numeric>

#include "core/check.h"
#include "core/parse.h"
#include "distributed/cores.h"
#include "distributed/mesh.h"
#include "system/log.h"

namespace kiln::distributed {
namespace {

/// Joins strings into one, with each string's size on a line before it.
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

/// Looks a name up in a list of names and values that alternate.
std::string value_of(const std::string& name, const std::vector<std::string>& metadata) {
  for (std::size_t i = 0; i + 1 < metadata.size(); i += 2) {
    if (metadata[i] == name) return metadata[i + 1];
  }
  return "none";
}

}  // namespace

ProcessGroup::ProcessGroup(const Launch& launch) : ranks_(launch.ranks) {
  if (ranks_ == 1) return;
  undo_default_binding();
  Rendezvous joined = rendezvous(launch);
  rank_ = joined.launch.rank;
  mpi_ = joined.mpi;
  Links mesh = connect_mesh(joined);
  control_plane_ = std::make_shared<ControlPlane>(std::move(joined));
  mesh_ = mesh_transport(std::move(mesh), rank_, control_plane_);
  if (!is_root()) silence_log();

  const std::vector<std::string> machines = share(asio::ip::host_name());
  const auto here = [&](int end) {
    return static_cast<int>(std::count(machines.begin(), machines.begin() + end, machines[rank_]));
  };
  local_rank_ = launch.local_rank.value_or(here(rank_));
  local_ranks_ = here(ranks_);
  const std::vector<std::string> cores = share(machines[rank_] + allowed_cores());
  split_cores_among(static_cast<int>(std::count(cores.begin(), cores.end(), cores[rank_])),
                    local_ranks_);
}

bool ProcessGroup::any_asks(bool asks) const {
  const char own = asks ? 1 : 0;
  std::vector<char> all(ranks_);
  const Waiting waiting;
  mesh_->all_gather(&own, all.data(), std::vector<int>(ranks_, 1));
  return std::ranges::count(all, 1) > 0;
}

void ProcessGroup::all_gather(std::span<const char> own, void* whole,
                              const std::vector<int>& sizes) const {
  if (!mesh_) {
    std::ranges::copy(own, static_cast<char*>(whole));
    return;
  }
  while (*helper_ && any_asks(false)) (*helper_)();
  const Waiting waiting;
  mesh_->all_gather(own.data(), static_cast<char*>(whole), sizes);
}

std::vector<std::string> ProcessGroup::share(const std::string& message) const {
  const std::vector<int> sizes = gather(static_cast<int>(message.size()));
  std::string all(std::accumulate(sizes.begin(), sizes.end(), std::size_t{0}), '\0');
  if (!all.empty()) all_gather(message, all.data(), sizes);
  std::vector<std::string> messages;
  std::size_t start = 0;
  for (const int size : sizes) start += messages.emplace_back(all, start, size).size();
  return messages;
}

Transport& ProcessGroup::transport() const { return mpi_ != nullptr ? *mpi_ : *mesh_; }

void ProcessGroup::all_or_throw(const std::function<void()>& work) const {
  if (!control_plane_) {
    work();
    return;
  }
  // It stays empty on success. Otherwise it is one byte of exit status, and then the message.
  std::string outcome;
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

void ProcessGroup::require_same(const Metadata& metadata) const {
  std::vector<std::string> flat;
  for (const auto& [name, value] : metadata) flat.insert(flat.end(), {name, value});
  const std::vector<std::string> all = share(packed(flat));
  const std::vector<std::string> on_root = unpacked(all[0]);
  for (int rank = 1; rank < ranks_; ++rank) {
    const std::vector<std::string> on_rank = unpacked(all[rank]);
    for (const std::vector<std::string>* names : {&on_root, &on_rank}) {
      for (std::size_t i = 0; i < names->size(); i += 2) {
        const std::string& name = (*names)[i];
        if (value_of(name, on_root) == value_of(name, on_rank)) continue;
        reject("the ranks disagree on {}: rank 0 has {}, and rank {} has {}", name,
               value_of(name, on_root), rank, value_of(name, on_rank));
      }
    }
  }
}

void ProcessGroup::leave() const {
  if (!control_plane_) return;
  std::ignore = gather(true);
  control_plane_->leave();
  if (mpi_ != nullptr) mpi_->finalize();
}

void ProcessGroup::abort(int status, const std::string& reason) const {
  control_plane_->abort(status, reason);
}

}  // namespace kiln::distributed
