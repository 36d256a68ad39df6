#include <fmt/core.h>

#include "cli/command.h"

namespace kiln::cli {
namespace {

/// In roff, a backslash starts an escape, a bare dash is a hyphen, and a line that starts with a
/// dot or an apostrophe is a request.
std::string escaped(const std::string& text) {
  std::string result = "\\&";
  for (const char c : text) {
    if (c == '\\' || c == '-') result += '\\';
    result += c == '\\' ? 'e' : c;
  }
  return result;
}

std::string part_on(const CommandHelp& command) {
  std::string text =
      fmt::format("{}.\n.PP\n{}\n.PP\nFor example:\n.IP\n.EX\n{}\n.EE\n", escaped(command.summary),
                  escaped(command.usage()), escaped(command.example));
  for (const HelpSection& section : command.sections) {
    text += fmt::format(".SS {}\n", escaped(section.heading));
    for (const HelpEntry& flag : section.flags)
      text += fmt::format(".TP\n\\fB{}\\fR\n{}.\n", escaped(flag.synopsis()),
                          escaped(flag.description()));
  }
  return text;
}

std::string manpage(const CommandHelp& program) {
  std::string text = fmt::format(
      ".\\\" -*- coding: UTF-8 -*-\n.TH KILN 1 \"\" \"kiln {}\"\n.nh\n.ad l\n.SH NAME\nkiln \\- "
      "{}\n.SH DESCRIPTION\n{}",
      KILN_VERSION, program.summary, part_on(program));
  for (const CommandHelp* command : program.all()) {
    if (command != &program && command->commands.empty())
      text += fmt::format(".SH {}\n{}", escaped(command->path), part_on(*command));
  }
  return text +
         ".SH EXIT STATUS\n0 when done, 1 when a run or a check failed, 2 for bad usage or bad "
         "input, and 128 plus the number of a signal that stopped a run.\n.SH SEE ALSO\nThe manual "
         "is "
         "installed in share/doc/kiln.\n";
}

}  // namespace

void add_manpage(Command& program) {
  program.add({"manpage", "Print kiln's man page", "| man -l -"}, [program] {
    fmt::print("{}", manpage(program.help()));
    return 0;
  });
}

}  // namespace kiln::cli
