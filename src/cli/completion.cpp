#include <fmt/format.h>

#include <algorithm>

#include "cli/command.h"

namespace kiln::cli {
namespace {

std::string choices_of(const HelpEntry& entry) {
  std::string words = entry.has_choices() ? entry.value : "";
  std::ranges::replace(words, '|', ' ');
  return words;
}

/// Shell code that sets `offers`, from `command`, the word `before` the cursor and the `word` at
/// it. If it sets none, the shell offers files.
std::string case_for(const CommandHelp& command) {
  std::string text = fmt::format("    '{}')\n      case $before:$word in\n", command.path);
  std::vector<std::string> flags{"--help"};
  std::vector<std::string> others;
  for (const HelpEntry& entry : command.flags()) {
    if (entry.is_flag()) flags.push_back(entry.name);
    if (!entry.has_choices()) continue;
    if (entry.is_flag()) {
      text += fmt::format("        {}:*) offers='{}' ;;\n", entry.name, choices_of(entry));
    } else {
      others.push_back(choices_of(entry));
    }
  }
  for (const CommandHelp& below : command.commands) others.push_back(below.name());
  return text +
         fmt::format("        *:-*) offers='{}' ;;\n        *) offers='{}' ;;\n      esac ;;\n",
                     fmt::join(flags, " "), fmt::join(others, " "));
}

/// The part that bash and zsh share. `typed` has the words between kiln and the cursor.
std::string find_offers(const CommandHelp& program) {
  std::vector<std::string> paths;
  std::string cases;
  for (const CommandHelp* command : program.all()) {
    paths.push_back(fmt::format("'{}'", command->path));
    cases += case_for(*command);
  }
  return fmt::format(R"(  local command=kiln before= offers= each
  for each in "${{typed[@]}}"; do
    case "$command $each" in {}) command="$command $each" ;; esac
    before=$each
  done
  case $command in
{}  esac
)",
                     fmt::join(paths, "|"), cases);
}

constexpr std::string_view kForBash = R"(_kiln() {{
  local typed=("${{COMP_WORDS[@]:1:COMP_CWORD-1}}") word=${{COMP_WORDS[COMP_CWORD]}}
{}  mapfile -t COMPREPLY < <(compgen -W "$offers" -- "$word")
}}
complete -o default -F _kiln kiln
)";

constexpr std::string_view kForZsh = R"(#compdef kiln
_kiln() {{
  local typed=("${{(@)words[2,CURRENT-1]}}") word=$PREFIX
{}  if [[ -n $offers ]]; then compadd -- ${{=offers}}; else _files; fi
}}
if [[ $funcstack[1] == _kiln ]]; then _kiln; else compdef _kiln kiln; fi
)";

}  // namespace

void add_completion(Command& program) {
  const auto shell = std::make_shared<std::string>();
  Command command =
      program.add({"completion", "Print a script that completes kiln's commands and flags",
                   "bash > kiln.bash && source kiln.bash"},
                  [program, shell] {
                    const std::string shared = find_offers(program.help());
                    *shell == "bash" ? fmt::print(kForBash, shared) : fmt::print(kForZsh, shared);
                    return 0;
                  });
  command.section("Arguments");
  command.choice("SHELL", *shell, {"bash", "zsh"}, "The shell");
  command.require("SHELL");
}

}  // namespace kiln::cli
