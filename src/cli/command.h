#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cli/help.h"
#include "core/numeric.h"
#include "settings/setting.h"

namespace CLI {  // NOLINT(readability-identifier-naming): CLI11's own name.
class App;
}

namespace kiln::cli {

struct About {
  std::string name, summary;
  std::string example;  ///< What follows the command's name. Its help opens with this.
};

/// Declares a command and its flags. Only command.cpp sees CLI11, which is slow to compile.
class Command {
 public:
  explicit Command(CLI::App& app) : app_(&app) {}

  /// `run` returns the exit status. The flags' variables must live as long as it does.
  Command add(const About& about, std::function<int()> run);
  /// A command that only has subcommands.
  Command group(const About& about);

  /// The flags that are declared from now on stand under this heading of the help. Headings come in
  /// the order of their first flags.
  void section(const std::string& heading);

  void toggle(const std::string& name, bool& value, const std::string& help);
  void text(const std::string& name, std::string& value, const std::string& help);
  void texts(const std::string& name, std::vector<std::string>& values, const std::string& help);
  void choice(const std::string& name, std::string& value, const std::vector<std::string>& choices,
              const std::string& help);
  /// T is int64_t, float or double. A plain value's default shows in the help.
  template <Number T>
  void number(const std::string& name, T& value, Bounds<T> bounds, const std::string& help);
  template <class T>
  void number(const std::string& name, std::optional<T>& value, Bounds<T> bounds,
              const std::string& help);

  /// Declares a flag for each row, under the row's own heading.
  void settings(const SettingsTable& table);
  /// Declares a flag for each row, under the current heading.
  void settings_here(const SettingsTable& table);

  /// Returns the names of the table's settings that the command line has set.
  [[nodiscard]] std::set<std::string> given(const SettingsTable& table) const;

  /// Makes --help show only these flags, and leave the rest to --help-all.
  void show_first(const std::vector<std::string>& names);
  void require(const std::string& name);
  void exclude_each_other(const std::vector<std::string>& names);

  /// All that has been declared for this command and those below it.
  [[nodiscard]] CommandHelp help() const;

 private:
  void declare(const Setting& setting, const std::string& help);

  CLI::App* app_;
};

/// Parses the command line and runs the command. Returns the exit status.
[[nodiscard]] int run_program(int argc, const char* const* argv,
                              const std::function<void(Command&)>& declare);

void add_train(Command& program);
void add_eval(Command& program);
void add_generate(Command& program);
void add_chat(Command& program);
void add_serve(Command& program);
void add_inspect(Command& program);
void add_tokenize(Command& program);
void add_train_tokenizer(Command& program);
void add_convert(Command& program);
void add_report(Command& program);
/// llm.c's flags have rules of their own, so this only lists the command in the help.
void add_llmc(Command& program);
[[nodiscard]] int run_llmc(const std::vector<std::string>& arguments);
void add_verify(Command& program);
void add_bench_step(Command& bench);
void add_bench_decode(Command& bench);
void add_bench_kernel(Command& bench);
void add_bench_block(Command& bench);
void add_completion(Command& program);
void add_manpage(Command& program);

}  // namespace kiln::cli
