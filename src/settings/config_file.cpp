#include "settings/config_file.h"

#include <fmt/format.h>
#include <toml++/toml.h>

#include <algorithm>
#include <sstream>

#include "core/check.h"
#include "core/parse.h"
#include "system/log.h"
#include "system/utf8.h"

namespace kiln {
namespace {

using Type = Setting::Type;

/// The value as it would be typed after the flag.
std::string typed(const toml::node& node, const Setting& setting) {
  if (setting.type == Type::kToggle) {
    if (!node.is_boolean()) reject("{}: expected true or false", setting.name);
    return node.ref<bool>() ? "true" : "false";
  }
  if (node.is_string()) return node.ref<std::string>();
  if (node.is_integer()) return fmt::to_string(node.ref<int64_t>());
  if (node.is_floating_point()) return fmt::to_string(node.ref<double>());
  if (node.is_date()) return (std::ostringstream() << node.ref<toml::date>()).str();
  reject("{}: expected {}", setting.name,
         setting.takes_list() ? "strings or numbers" : "one string or number");
}

Setting::Values values_in(const toml::node& node, const Setting& setting) {
  Setting::Values values;
  if (node.is_array() && setting.takes_list()) {
    for (const toml::node& element : *node.as_array()) values.push_back(typed(element, setting));
  } else {
    values.push_back(typed(node, setting));
  }
  return values;
}

toml::table parsed_toml(const MappedFile& file) {
  constexpr int64_t kLargest = 16 << 20;
  if (file.size() > kLargest) reject("{} is too large to be a file of settings", file.name());
  try {
    return toml::parse(file.text());
  } catch (const toml::parse_error& error) {
    reject("{}, line {}: it is not TOML in UTF-8: {}", file.name(), error.source().begin.line,
           error.description());
  }
}

std::string toml_value(const std::string& value, const Setting& setting) {
  const bool is_name = setting.scope == Setting::Scope::kPath || setting.takes_list();
  if (setting.type == Type::kToggle || setting.type == Type::kReal ||
      setting.type == Type::kReals ||
      (!is_name && parse_exactly<int64_t>(value) && (value == "0" || value[0] != '0')))
    return value;
  const toml::value<std::string> text(repaired_utf8(value));
  std::ostringstream quoted;
  quoted << toml::toml_formatter(text, toml::format_flags::allow_unicode_strings);
  return quoted.str();
}

}  // namespace

TrainSettings with_config_file(const TrainSettings& settings, const Path& file) {
  const toml::table whole = parsed_toml(MappedFile(file));
  const toml::table* section = whole.size() == 1 ? whole["train"].as_table() : nullptr;
  TrainSettings scratch;
  const SettingsTable table = table_of(scratch);
  StoredFlags flags;
  for (const auto& [key, node] : section != nullptr ? *section : whole) {
    std::string flag = fmt::format("--{}", key.str());
    std::ranges::replace(flag, '_', '-');
    try {
      const Setting* setting = find_setting(table, flag);
      if (setting == nullptr) reject("kiln train has no setting {}", flag);
      if (!flags.emplace(flag, values_in(node, *setting)).second) reject("{} is set twice", flag);
      setting->set(flags[flag]);  // This checks the value while its line is known.
    } catch (const InputError& error) {
      reject("{}, line {}: {}", file.string(), node.source().begin.line, error.what());
    }
  }
  return merged_with(settings, flags);
}

void write_config_file(const StoredFlags& flags, const Path& file) {
  std::string text =
      "# kiln wrote this. To repeat the run: kiln train --config FILE --out NEW_FOLDER\n";
  if (std::filesystem::exists(file) && !MappedFile(file).text().starts_with(text)) {
    notice_once(fmt::format("{} is not kiln's, and stays as it is", file.string()));
    return;
  }
  TrainSettings scratch;
  for (const Setting& setting : table_of(scratch)) {
    const auto found = flags.find(setting.name);
    if (found == flags.end()) continue;
    std::vector<std::string> values;
    for (const std::string& value : found->second) values.push_back(toml_value(value, setting));
    const std::string joined = fmt::format("{}", fmt::join(values, ", "));
    text += fmt::format("{} = {}\n", setting.name.substr(2),
                        setting.takes_list() ? fmt::format("[{}]", joined) : joined);
  }
  write_file(file, text);
}

}  // namespace kiln
