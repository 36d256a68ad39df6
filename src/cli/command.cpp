#include "cli/command.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>

#include "cli/version.h"
#include "core/check.h"
#include "core/nearest.h"

namespace kiln::cli {
namespace {

bool is_flag(std::string_view word) {
  const std::string_view name = word.substr(0, word.find('='));
  return word == "-h" ||
         (name.size() > 2 && name.starts_with("--") && name[2] != '-' &&
          name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_") == std::string::npos);
}

/// Ends an argument in a NUL, which none can have otherwise, if its value must be taken as it is.
/// CLI11 takes "[a,b]" for a list, and gives "{}" and "%%" meanings of their own, even if a file
/// has such a name. After "--flag=" it would take the next argument. And only a value that was
/// joined to its flag may look like a flag itself.
std::string protected_if_literal(std::string argument) {
  const bool is_joined = is_flag(argument) && argument.find('=') != std::string::npos;
  const std::string value = is_joined ? argument.substr(argument.find('=') + 1) : argument;
  const bool is_special = value.starts_with('[') || value == "{}" || value == "%%";
  std::error_code ignored;
  if ((is_special && std::filesystem::exists(value, ignored)) ||
      (is_joined && (value.empty() || is_flag(value))))
    argument += '\0';
  return argument;
}

void set_unprotected(const Setting& setting, Setting::Values values) {
  for (std::string& value : values) {
    if (is_flag(value) && setting.name.starts_with('-')) {
      reject("{0} needs a value, and the flag {1} follows it; if that is the value, write {0}={1}",
             setting.name, value.substr(0, value.find('\0')));
    }
    if (value.ends_with('\0')) value.pop_back();
  }
  setting.set(values);
}

/// A flag that takes a list joins its values. With any other, one of them would be lost.
void reject_repeated_flags(const CLI::App& command) {
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_multi_option_policy() != CLI::MultiOptionPolicy::TakeLast) continue;
    std::vector<std::string> values = option->results();
    for (std::string& value : values) std::erase(value, '\0');
    const auto differs = std::ranges::adjacent_find(values, std::not_equal_to());
    if (differs != values.end()) {
      reject("{} is given twice, as {} and as {}; give it once", option->get_name(), differs[0],
             differs[1]);
    }
  }
}

std::string choices_text(const std::vector<std::string>& choices) {
  return fmt::format("{}", fmt::join(choices, "|"));
}

std::string path_of(const CLI::App* app) {
  std::string path = app->get_name();
  while ((app = app->get_parent()) != nullptr) path.insert(0, app->get_name() + " ");
  return path;
}

// NOLINTNEXTLINE(misc-no-recursion): commands nest.
CommandHelp help_of(const CLI::App* app) {
  // CLI11 keeps the example for us as the footer, and the names of the common flags as the usage.
  CommandHelp help{path_of(app), app->get_description(), path_of(app) + " " + app->get_footer()};
  for (const CLI::Option* option : app->get_options()) {
    if (option == app->get_help_ptr() || option == app->get_help_all_ptr()) continue;
    auto section = std::ranges::find(help.sections, option->get_group(), &HelpSection::heading);
    if (section == help.sections.end())
      section = help.sections.insert(section, {option->get_group()});
    const std::string value = option->get_type_name();
    section->flags.push_back(
        {.name = option->get_name(),
         .value = value.substr(0, value.find(':')),
         .text = option->get_description(),
         .initial = option->get_default_str(),
         .is_list = option->get_allow_extra_args(),
         .is_required = option->get_required(),
         .is_common = app->get_usage().find(option->get_name() + " ") != std::string::npos});
  }
  for (const CLI::App* below : app->get_subcommands({})) help.commands.push_back(help_of(below));
  return help;
}

/// A mistyped flag or command also makes others seem to be missing, so it is the error to report.
void reject_unknown_word(const CLI::App& app) {
  const CLI::App* command = &app;
  while (!command->get_subcommands().empty()) command = command->get_subcommands().front();
  const CommandHelp help = help_of(command);
  std::vector<std::string> names;
  for (const HelpEntry& flag : help.flags()) names.push_back(flag.name);
  for (const CommandHelp& below : help.commands) names.push_back(below.name());
  for (const std::string& word : app.remaining(true)) {
    if (!is_flag(word) && help.commands.empty()) continue;
    const std::string typed = word.substr(0, word.find('='));
    const std::string suggestion = suggestion_for(typed, names);
    reject("{} has no {} {}{}", help.path, is_flag(word) ? "flag" : "command", typed,
           suggestion.empty() ? " (see --help)" : suggestion);
  }
}

}  // namespace

Command Command::add(const About& about, std::function<int()> run) {
  CLI::App& command = *app_->add_subcommand(about.name, about.summary)->footer(about.example);
  command.callback([&command, body = std::move(run)] {
    reject_repeated_flags(command);
    if (const int status = body(); status != 0) throw CLI::RuntimeError(status);
  });
  return Command(command);
}

Command Command::group(const About& about) {
  return Command(*app_->add_subcommand(about.name, about.summary)
                      ->footer(about.example)
                      ->require_subcommand(1));
}

void Command::section(const std::string& heading) { app_->option_defaults()->group(heading); }

CommandHelp Command::help() const { return help_of(app_); }

void Command::toggle(const std::string& name, bool& value, const std::string& help) {
  app_->add_flag(name, value, help);
}

void Command::text(const std::string& name, std::string& value, const std::string& help) {
  declare(Setting::text(name, value), help);
}

void Command::texts(const std::string& name, std::vector<std::string>& values,
                    const std::string& help) {
  declare(Setting::texts(name, values), help);
}

void Command::choice(const std::string& name, std::string& value,
                     const std::vector<std::string>& choices, const std::string& help) {
  app_->add_option(name, value, help)
      ->check(CLI::IsMember(choices))
      ->type_name(choices_text(choices))
      ->capture_default_str();
}

template <Number T>
void Command::number(const std::string& name, T& value, Bounds<T> bounds, const std::string& help) {
  declare(Setting::number(name, value, bounds), help);
}
template void Command::number(const std::string&, int64_t&, Bounds<int64_t>, const std::string&);
template void Command::number(const std::string&, float&, Bounds<float>, const std::string&);
template void Command::number(const std::string&, double&, Bounds<double>, const std::string&);

template <class T>
void Command::number(const std::string& name, std::optional<T>& value, Bounds<T> bounds,
                     const std::string& help) {
  declare(Setting::number(name, value, bounds), help);
}
template void Command::number(const std::string&, std::optional<int64_t>&, Bounds<int64_t>,
                              const std::string&);
template void Command::number(const std::string&, std::optional<double>&, Bounds<double>,
                              const std::string&);

void Command::declare(const Setting& setting, const std::string& help) {
  using Type = Setting::Type;
  if (setting.type == Type::kToggle) {
    toggle(setting.name, *setting.enabled, help);
    return;
  }
  if (setting.takes_list()) {
    const auto set = [setting](const Setting::Values& values) { set_unprotected(setting, values); };
    app_->add_option_function<Setting::Values>(setting.name, set, help)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
        ->type_name(setting.type == Type::kReals ? "NUMBER" : "TEXT")
        ->allow_extra_args(setting.type != Type::kRepeated);
    return;
  }
  CLI::Option* option = app_->add_option_function<std::string>(
      setting.name, [setting](const std::string& text) { set_unprotected(setting, {text}); }, help);
  if (setting.type == Type::kChoice)
    option->check(CLI::IsMember(setting.choices))->type_name(choices_text(setting.choices));
  if (setting.type == Type::kInteger) option->type_name("INT");
  if (setting.type == Type::kReal) option->type_name("NUMBER");
  if (const Setting::Values initial = setting.get(); !initial.empty())
    option->default_str(initial[0]);
}

void Command::settings(const SettingsTable& table) {
  for (const Setting& setting : table) {
    section(setting.heading);
    declare(setting, setting.help);
  }
}

void Command::settings_here(const SettingsTable& table) {
  for (const Setting& setting : table) declare(setting, setting.help);
}

std::set<std::string> Command::given(const SettingsTable& table) const {
  std::set<std::string> names;
  for (const Setting& setting : table) {
    const CLI::Option* option = app_->get_option_no_throw(setting.name);
    if (option != nullptr && option->count() > 0) names.insert(setting.name);
  }
  return names;
}

void Command::show_first(const std::vector<std::string>& names) {
  app_->usage(fmt::format("{} ", fmt::join(names, " ")));
}

void Command::require(const std::string& name) { app_->get_option(name)->required(); }

void Command::exclude_each_other(const std::vector<std::string>& names) {
  for (std::size_t i = 0; i < names.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) app_->get_option(names[i])->excludes(names[j]);
  }
}

int run_program(int argc, const char* const* argv, const std::function<void(Command&)>& declare) {
  CLI::App app("Train, fine-tune and run language models", "kiln");
  app.footer(
      "train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora 16 --out run");
  app.formatter_fn([](const CLI::App* asked, const std::string&, CLI::AppFormatMode mode) {
    return help_text(help_of(asked), mode == CLI::AppFormatMode::All);
  });
  app.set_help_all_flag("--help-all");
  app.set_version_flag("--version", version_text, "Say what was built in, and which GPU kiln sees")
      ->group("Flags");
  app.require_subcommand(0, 1);
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  Command program(app);
  declare(program);
  try {
    std::vector<std::string> last_first;  // CLI11 takes them in this order.
    for (int i = argc - 1; i > 0; --i) last_first.push_back(protected_if_literal(argv[i]));
    app.parse(last_first);
  } catch (const CLI::RuntimeError& status) {
    return status.get_exit_code();
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    reject_unknown_word(app);
    reject("{} (see --help)", error.what());
  }
  if (app.get_subcommands().empty()) reject("a command is needed\n\n{}", app.help());
  return 0;
}

}  // namespace kiln::cli
