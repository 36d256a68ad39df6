#pragma once

// The declared flags as plain data. The help, the man page and the shells' completions are all made
// from it, so none of them can fall behind.

#include <string>
#include <vector>

namespace kiln::cli {

struct HelpEntry {
  std::string name;   ///< A flag, or with no dashes an argument, such as PATH.
  std::string value;  ///< TEXT, INT, NUMBER, choices as a|b, or empty for a switch.
  std::string text;
  std::string initial;
  bool is_list = false;
  bool is_required = false;
  bool is_common = false;  ///< If any of a command's flags is, --help shows only those.

  [[nodiscard]] bool is_flag() const { return name.starts_with('-'); }
  [[nodiscard]] bool has_choices() const { return value.find('|') != std::string::npos; }
  /// Such as "--data TEXT...".
  [[nodiscard]] std::string synopsis() const;
  /// The text, and then the default or that it is required.
  [[nodiscard]] std::string description() const;
};

struct HelpSection {
  std::string heading;
  std::vector<HelpEntry> flags{};
};

struct CommandHelp {  // NOLINT(misc-no-recursion): copying one copies its commands.
  std::string path;   ///< Such as "kiln bench step".
  std::string summary;
  std::string example;
  std::vector<HelpSection> sections{};
  std::vector<CommandHelp> commands{};

  [[nodiscard]] std::string name() const { return path.substr(path.rfind(' ') + 1); }
  [[nodiscard]] std::vector<HelpEntry> flags() const;
  /// The path with its required flags and its arguments.
  [[nodiscard]] std::string usage() const;
  /// This command and all below it, each before its own commands.
  [[nodiscard]] std::vector<const CommandHelp*> all() const;
};

/// What --help prints, or with `shows_all` --help-all.
[[nodiscard]] std::string help_text(const CommandHelp& command, bool shows_all);

}  // namespace kiln::cli
