#include "cli/help.h"

#include <fmt/core.h>

#include <algorithm>
#include <sstream>

namespace kiln::cli {
namespace {

constexpr std::size_t kTextColumn = 30;
constexpr std::size_t kLineWidth = 100;

/// A term, with its text wrapped in the column beside it.
std::string entry_lines(const std::string& term, const std::string& text) {
  std::string lines;
  std::string line = "  " + term;
  const auto end_line = [&] {
    lines += line + "\n";
    line.clear();
  };
  if (line.size() + 2 > kTextColumn) end_line();
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    if (line.size() > kTextColumn && line.size() + 1 + word.size() > kLineWidth) end_line();
    line.resize(std::max(line.size() + 1, kTextColumn), ' ');
    line += word;
  }
  end_line();
  return lines;
}

}  // namespace

std::string HelpEntry::synopsis() const {
  const char* more = is_list ? "..." : "";
  if (!is_flag()) return (has_choices() ? value : name) + more;
  return value.empty() ? name : fmt::format("{} {}{}", name, value, more);
}

std::string HelpEntry::description() const {
  if (is_required) return text + ". Required";
  return initial.empty() || value.empty() || text.find("Default: ") != std::string::npos
             ? text
             : fmt::format("{}. Default: {}", text, initial);
}

std::vector<HelpEntry> CommandHelp::flags() const {
  std::vector<HelpEntry> found;
  for (const HelpSection& section : sections)
    found.insert(found.end(), section.flags.begin(), section.flags.end());
  return found;
}

std::string CommandHelp::usage() const {
  if (!commands.empty()) return path + " COMMAND [FLAGS]";
  std::string text = path;
  bool has_optional_flags = false;
  for (const HelpEntry& flag : flags()) {
    if (flag.is_required) {
      text += fmt::format(" {}", flag.synopsis());
    } else if (flag.is_flag()) {
      has_optional_flags = true;
    } else {
      text += fmt::format(" [{}]", flag.synopsis());
    }
  }
  return has_optional_flags ? text + " [FLAGS]" : text;
}

// NOLINTNEXTLINE(misc-no-recursion): commands nest.
std::vector<const CommandHelp*> CommandHelp::all() const {
  std::vector<const CommandHelp*> found{this};
  for (const CommandHelp& command : commands) {
    const std::vector<const CommandHelp*> below = command.all();
    found.insert(found.end(), below.begin(), below.end());
  }
  return found;
}

std::string help_text(const CommandHelp& command, bool shows_all) {
  std::string text = fmt::format("{}. For example:\n\n  {}\n\nUsage: {}\n", command.summary,
                                 command.example, command.usage());
  if (!command.commands.empty()) text += "\nCommands, each with its own --help:\n";
  for (const CommandHelp& below : command.commands)
    text += entry_lines(below.name(), below.summary);
  const std::vector<HelpEntry> flags = command.flags();
  if (const auto common = std::ranges::count_if(flags, &HelpEntry::is_common);
      common > 0 && !shows_all) {
    text += "\nThe flags that most runs need:\n";
    for (const HelpEntry& flag : flags) {
      if (flag.is_common) text += entry_lines(flag.synopsis(), flag.description());
    }
    return text + fmt::format("\n--help-all lists {} more.\n", std::ssize(flags) - common);
  }
  for (const HelpSection& section : command.sections) {
    text += fmt::format("\n{}:\n", section.heading);
    for (const HelpEntry& flag : section.flags)
      text += entry_lines(flag.synopsis(), flag.description());
  }
  return text;
}

}  // namespace kiln::cli
