#include <cstdio>
#include <exception>

#include "cli/command.h"
#include "kiln/error.h"

namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

void declare_commands(kiln::cli::Command& program) {
  using namespace kiln::cli;
  add_train(program);
  add_eval(program);
  add_convert(program);
  add_verify(program);
  Command bench = program.group("bench", "Time a step, a kernel or a block");
  add_bench_step(bench);
  add_bench_kernel(bench);
  add_bench_block(bench);
}

int report(const std::exception& error, int status) {
  std::fprintf(stderr, "kiln: %s\n", error.what());
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const int status = kiln::cli::run_program(argc, argv, declare_commands);
    if (std::fflush(stdout) != 0) throw kiln::Error("cannot write the result to stdout");
    return status;
  } catch (const kiln::InputError& error) {
    return report(error, kBadInput);
  } catch (const std::exception& error) {
    return report(error, kFailed);
  }
}
