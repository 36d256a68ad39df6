#include "cli/startup.h"

#include <fcntl.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <csignal>
#include <span>
#include <string_view>
#include <vector>

#include "cli/stop_signals.h"
#include "distributed/cores.h"
#include "system/log.h"

namespace kiln::cli {
namespace {

bool generates(std::span<char*> words) {
  const auto word = [&](std::size_t i) -> std::string_view {
    return i < words.size() ? words[i] : "";
  };
  return word(1) == "generate" || word(1) == "chat" || word(1) == "serve" ||
         (word(1) == "bench" && word(2) == "decode");
}

/// By default an OpenMP thread with nothing to do spins for milliseconds, and so keeps the core
/// from the thread that it waits for. Two processes on the same cores then run many times slower. A
/// short spin costs one process little. OpenMP takes that setting only from the environment, as
/// it is loaded, so the program starts again with it. If that fails, it goes on as it is.
void restart_with_short_spins(int argc, char** argv, char** environment) {
  // Generation's ops take about as long as waking a thread does, so there a longer spin pays.
  const char* spins =
      generates({argv, argv + argc}) ? "GOMP_SPINCOUNT=30000" : "GOMP_SPINCOUNT=1000";
  std::vector<const char*> variables{"OMP_WAIT_POLICY=passive", spins};
  for (; *environment != nullptr; ++environment) {
    const std::string_view variable = *environment;
    if (variable.starts_with("OMP_WAIT_POLICY=") || variable.starts_with("GOMP_SPINCOUNT=")) return;
    variables.push_back(*environment);
  }
  variables.push_back(nullptr);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel gives this address as a number.
  const auto* program = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
  execve(program, argv, const_cast<char**>(variables.data()));
}

// The loader calls this before the libraries' constructors, which are most of the time to start.
[[gnu::used, gnu::section(".preinit_array")]] constexpr auto kBeforeLibraries =
    restart_with_short_spins;

/// A new file gets the lowest free descriptor. If that were stderr's, messages would end up in it.
/// The stand-ins are read-only, so that a result written to a closed stdout is still an error.
void fill_standard_descriptors() {
  for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

}  // namespace

void set_up_process() {
  fill_standard_descriptors();
  log_to_stderr();
  clean_up_on_signals();
  std::signal(SIGXFSZ, SIG_IGN);  // So that a file size limit is an error like a full disk.
  distributed::split_cores_among(1, 1);
}

}  // namespace kiln::cli
