#include <exception>
#include <filesystem>

#include "cli/command.h"
#include "cli/process.h"
#include "cli/startup.h"
#include "cli/terminal_output.h"
#include "serve/grammar_trial.h"
#include "system/log.h"

namespace {

void declare_commands(kiln::cli::Command& program) {
  using namespace kiln::cli;
  add_train(program);
  add_eval(program);
  add_generate(program);
  add_chat(program);
  add_serve(program);
  add_inspect(program);
  add_tokenize(program);
  add_train_tokenizer(program);
  add_convert(program);
  add_report(program);
  add_llmc(program);
  add_verify(program);
  Command bench = program.group({"bench", "Time a step, decoding, a kernel or a block",
                                 "step --model d12 --batch 4 --seq 64"});
  add_bench_step(bench);
  add_bench_decode(bench);
  add_bench_kernel(bench);
  add_bench_block(bench);
  add_completion(program);
  add_manpage(program);
}

int run(const std::vector<const char*>& words) {
  const bool as_llmc = std::filesystem::path(words.at(0)).filename() == "train_gpt2cu";
  if (as_llmc || (words.size() > 1 && std::string_view(words[1]) == "llmc")) {
    return kiln::cli::run_llmc({words.begin() + (as_llmc ? 1 : 2), words.end()});
  }
  if (words.size() == 2 && std::string_view(words[1]) == kiln::serve::kGrammarTrialWord) {
    kiln::serve::run_grammar_trial();
    return 0;
  }
  return kiln::cli::run_program(static_cast<int>(words.size()), words.data(), declare_commands);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    kiln::cli::set_up_process();
    kiln::cli::escape_controls_on_stdout();
    const int status = run({argv, argv + argc});
    kiln::cli::flush_results();
    return status;
  } catch (const std::exception& error) {
    kiln::log_error(error.what());
    return kiln::cli::exit_status_of(error);
  }
}
