#include "cli/command.h"

#include <CLI/CLI.hpp>
#include <cmath>

#include "core/check.h"
#include "core/parse.h"

namespace kiln::cli {
namespace {

template <class T>
CLI::Option* add_number(CLI::App& app, const std::string& name, Bounds<T> bounds,
                        const std::string& help, const std::function<void(T)>& store) {
  return app
      .add_option_function<std::string>(
          name, [=](const std::string& text) { store(parse_number(name, text, bounds)); }, help)
      ->type_name(std::is_integral_v<T> ? "INT" : "NUMBER");
}

}  // namespace

template <class T>
T parse_number(const std::string& flag, const std::string& text, Bounds<T> bounds) {
  const std::optional<T> value = parse_exactly<T>(text);
  if (!value || std::isnan(*value) || *value < bounds.low || *value > bounds.high) {
    reject("{} {}: expected {} from {} to {}", flag, text,
           std::is_integral_v<T> ? "a whole number" : "a number", bounds.low, bounds.high);
  }
  return *value;
}
template int64_t parse_number(const std::string&, const std::string&, Bounds<int64_t>);

Command Command::add(const std::string& name, const std::string& help, std::function<int()> run) {
  CLI::App& command = *app_->add_subcommand(name, help);
  command.callback([body = std::move(run)] {
    if (const int status = body(); status != 0) throw CLI::RuntimeError(status);
  });
  return Command(command);
}

Command Command::group(const std::string& name, const std::string& help) {
  return Command(*app_->add_subcommand(name, help)->require_subcommand(1));
}

void Command::toggle(const std::string& name, bool& value, const std::string& help) {
  app_->add_flag(name, value, help);
}

void Command::text(const std::string& name, std::string& value, const std::string& help) {
  app_->add_option(name, value, help)->capture_default_str();
}

void Command::texts(const std::string& name, std::vector<std::string>& values,
                    const std::string& help) {
  app_->add_option(name, values, help)->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

void Command::choice(const std::string& name, std::string& value,
                     const std::vector<std::string>& choices, const std::string& help) {
  app_->add_option(name, value, help)->check(CLI::IsMember(choices))->capture_default_str();
}

template <Number T>
void Command::number(const std::string& name, T& value, Bounds<T> bounds, const std::string& help) {
  add_number<T>(*app_, name, bounds, help, [&value](T parsed) {
    value = parsed;
  })->default_str(fmt::format("{}", value));
}
template void Command::number(const std::string&, int64_t&, Bounds<int64_t>, const std::string&);
template void Command::number(const std::string&, float&, Bounds<float>, const std::string&);
template void Command::number(const std::string&, double&, Bounds<double>, const std::string&);

template <class T>
void Command::number(const std::string& name, std::optional<T>& value, Bounds<T> bounds,
                     const std::string& help) {
  add_number<T>(*app_, name, bounds, help, [&value](T parsed) { value = parsed; });
}
template void Command::number(const std::string&, std::optional<int64_t>&, Bounds<int64_t>,
                              const std::string&);
template void Command::number(const std::string&, std::optional<double>&, Bounds<double>,
                              const std::string&);

FlagValues Command::values() const {
  FlagValues values;
  for (const CLI::Option* option : app_->get_options()) {
    const std::vector<std::string>& given = option->results();
    const bool takes_all = option->get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll;
    if (!given.empty()) {
      values[option->get_name()] = {takes_all ? given.begin() : given.end() - 1, given.end()};
    } else if (!option->get_default_str().empty()) {
      values[option->get_name()] = {option->get_default_str()};
    }
  }
  return values;
}

void Command::fall_back_on(const FlagValues& values) {
  for (const auto& [name, texts] : values) {
    CLI::Option* option = app_->get_option_no_throw(name);
    if (option == nullptr || option->count() > 0) continue;
    for (const std::string& text : texts) option->add_result(text);
    option->run_callback();
  }
}

void Command::require(const std::string& name) { app_->get_option(name)->required(); }

void Command::exclude_each_other(const std::vector<std::string>& names) {
  for (std::size_t i = 0; i < names.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) app_->get_option(names[i])->excludes(names[j]);
  }
}

int run_program(int argc, const char* const* argv, const std::function<void(Command&)>& declare) {
  CLI::App app("Trains and runs GPT-2-class language models.", "kiln");
  app.set_version_flag("--version", "kiln " KILN_VERSION);
  app.require_subcommand(0, 1);
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  Command program(app);
  declare(program);
  try {
    app.parse(argc, argv);
  } catch (const CLI::RuntimeError& status) {
    return status.get_exit_code();
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    reject("{} (see --help)", error.what());
  }
  if (app.get_subcommands().empty()) reject("a command is needed\n\n{}", app.help());
  return 0;
}

}  // namespace kiln::cli
