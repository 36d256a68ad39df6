#include "distributed/launch.h"

#include <fmt/format.h>
#include <unistd.h>

#include "core/check.h"
#include "core/parse.h"
#include "system/environment.h"

namespace kiln::distributed {
namespace {

constexpr int kDefaultPort =
    29500;  // It is PyTorch's default, so firewalls are likely to allow it.

std::optional<int> number_in(const char* name, int low, int high) {
  const std::optional<std::string> text = environment(name);
  if (!text) return std::nullopt;
  const std::optional<int> number = parse_exactly<int>(*text);
  if (!number || *number < low || *number > high)
    reject("{}={}: expected a whole number from {} to {}", name, *text, low, high);
  return number;
}

Launch from_variables(const char* rank_name, const char* size_name) {
  const std::optional<int> ranks = number_in(size_name, 1, kMostRanks);
  if (!ranks) reject("{} is set, but {} is not", rank_name, size_name);
  if (*ranks == 1 && !environment(rank_name)) return {};
  const std::optional<int> rank = number_in(rank_name, 0, *ranks - 1);
  if (!rank) reject("{} is set, but {} is not", size_name, rank_name);
  return {.rank = *rank, .ranks = *ranks, .host = environment("MASTER_ADDR").value_or("")};
}

/// torchrun keeps MASTER_PORT for its own store. Ranks that are each given the same number derive
/// the same port from it, below Linux's ephemeral range. The next port up would often be that of
/// another job.
int port_beside(int taken) {
  const int port = 10000 + taken % 10000;
  return port == taken ? port + 10000 : port;
}

Launch from_rank_variables() {
  Launch launch = from_variables("RANK", "WORLD_SIZE");
  if (launch.ranks == 1) return launch;
  if (launch.host.empty())
    reject("WORLD_SIZE is {}, but MASTER_ADDR, rank 0's machine, is not set", launch.ranks);
  launch.port = master_port(kDefaultPort);
  if (environment("TORCHELASTIC_RUN_ID") && !environment("KILN_PORT"))
    launch.port = port_beside(launch.port);
  launch.local_rank = number_in("LOCAL_RANK", 0, kMostRanks);
  if (number_in("LOCAL_WORLD_SIZE", 1, kMostRanks) == launch.ranks) {
    launch.host = kLoopback;
    launch.shares_output = environment("TORCHELASTIC_RUN_ID").has_value();
  }
  return launch;
}

Launch from_mpirun(const char* rank_name, const char* size_name) {
  Launch launch = from_variables(rank_name, size_name);
  launch.way = Launch::Way::kMpi;
  launch.port = master_port(kDefaultPort);
  launch.shares_output = true;
  return launch;
}

/// Returns the first host of a Slurm node list. For "gpu[03-05,9]-ib,other", that is gpu03-ib.
std::string first_host(std::string_view list) {
  std::string host;
  bool in_brackets = false;
  bool past_first = false;
  for (const char c : list) {
    if (c == '[' || c == ']') {
      in_brackets = c == '[';
      past_first = false;
    } else if (in_brackets && (c == ',' || c == '-')) {
      past_first = true;
    } else if (c == ',') {
      break;
    } else if (!past_first) {
      host += c;
    }
  }
  return host;
}

/// `srun -n4 --pty bash` gives the shell the variables of task 0 of four, but a command that is
/// typed there runs once. An srun from that shell hands SLURM_PTY_PORT on to real tasks. Those are
/// kiln itself, or else read from a pipe instead of a terminal.
bool is_in_interactive_shell() {
  if (environment("SLURM_PROCID") != "0") return false;
  if (!environment("SLURM_PTY_PORT") && isatty(STDIN_FILENO) == 0) return false;
  const std::optional<int> task = number_in("SLURM_TASK_PID", 0, INT32_MAX);
  std::error_code ignored;
  return task != getpid() &&
         !(task && std::filesystem::is_fifo(fmt::format("/proc/{}/fd/0", *task), ignored));
}

Launch from_srun() {
  if (is_in_interactive_shell()) return {};
  Launch launch = from_variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  if (launch.ranks == 1) return launch;
  if (environment("SLURM_STEP_NUM_NODES") == "1") launch.host = kLoopback;
  if (launch.host.empty())
    launch.host = first_host(environment("SLURM_STEP_NODELIST").value_or(""));
  if (launch.host.empty())
    reject("srun started {} ranks, but neither SLURM_STEP_NODELIST nor MASTER_ADDR is set",
           launch.ranks);
  // Jobs and steps that share a machine need ports of their own, below Linux's ephemeral range.
  const int64_t job = number_in("SLURM_JOB_ID", 0, INT32_MAX).value_or(0);
  const int64_t step = number_in("SLURM_STEP_ID", 0, INT32_MAX).value_or(0);
  launch.port = master_port(20000 + static_cast<int>((job + 997 * step) % 9000));
  launch.shares_output = true;
  return launch;
}

}  // namespace

Launch launch_from_environment() {
  if (environment("RANK") || environment("WORLD_SIZE")) return from_rank_variables();
  // Inside a Slurm job, mpirun starts its daemons with srun. Slurm's variables then count the
  // daemons and not the ranks, so MPI's are checked first.
  if (environment("OMPI_COMM_WORLD_SIZE"))
    return from_mpirun("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  if (environment("MPI_LOCALNRANKS")) return from_mpirun("PMI_RANK", "PMI_SIZE");
  // SLURM_NTASKS would not do: a batch script has it too, and is one process.
  if (environment("SLURM_STEP_NUM_TASKS")) return from_srun();
  if (environment("PMI_SIZE")) return from_mpirun("PMI_RANK", "PMI_SIZE");
  return {};
}

int master_port(int usual) {
  return number_in(environment("KILN_PORT") ? "KILN_PORT" : "MASTER_PORT", 1, UINT16_MAX)
      .value_or(usual);
}

std::string format_ranks(const std::vector<int>& ranks) {
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", "));
}

}  // namespace kiln::distributed
