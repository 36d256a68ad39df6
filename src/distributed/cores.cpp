#include "distributed/cores.h"

#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>

#include "system/cpu_quota.h"
#include "system/environment.h"
#include "system/file.h"

namespace kiln::distributed {
namespace {

/// Returns the cores that the process may run on, or an empty set if the system does not say.
cpu_set_t cores_of(pid_t process) {
  cpu_set_t cores{};
  sched_getaffinity(process, sizeof cores, &cores);
  return cores;
}

}  // namespace

void undo_default_binding() {
  constexpr std::array kRequests{"OMPI_MCA_hwloc_base_binding_policy",
                                 "OMPI_MCA_rmaps_base_mapping_policy", "OMPI_MCA_orte_rankfile",
                                 "OMPI_MCA_hwloc_base_cpu_list", "OMPI_MCA_hwloc_base_cpu_set"};
  if (!environment("OMPI_MCA_orte_bound_at_launch") ||
      std::any_of(kRequests.begin(), kRequests.end(), environment))
    return;
  const cpu_set_t launchers = cores_of(getppid());
  sched_setaffinity(0, sizeof launchers, &launchers);
}

std::string allowed_cores() {
  const cpu_set_t cores = cores_of(0);
  return std::string(bytes_of_value(cores));
}

void split_cores_among(int on_same_cores, int on_machine) {
  if (environment("OMP_NUM_THREADS")) return;
  // With OMP_PROC_BIND, this thread has been bound to one core already, and only OpenMP knows all.
  const int share =
      std::min(omp_get_num_procs() / on_same_cores, cpu_quota().value_or(CPU_SETSIZE) / on_machine);
  omp_set_num_threads(std::max(1, share));
}

}  // namespace kiln::distributed
