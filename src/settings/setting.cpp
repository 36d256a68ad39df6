#include "settings/setting.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/check.h"
#include "core/nearest.h"
#include "core/parse.h"

namespace kiln {
namespace {

using Values = Setting::Values;

/// Adapts the parser of one value to a list, of which the last value counts.
std::function<void(const Values&)> from_last(std::function<void(const std::string&)> parse) {
  return [parse = std::move(parse)](const Values& values) {
    if (!values.empty()) parse(values.back());
  };
}

/// A stored run may have a toggle as it was typed, such as `no` from `--raw=no`.
bool is_on(const std::string& text) {
  constexpr std::array kOff{"false", "off", "no", "disable", "f", "n", "-"};
  if (const std::optional<int64_t> count = parse_exactly<int64_t>(text)) return *count > 0;
  return std::find(kOff.begin(), kOff.end(), lower_case(text)) == kOff.end();
}

template <class T>
constexpr Setting::Type kNumberType =
    std::is_integral_v<T> ? Setting::Type::kInteger : Setting::Type::kReal;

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
template float parse_number(const std::string&, const std::string&, Bounds<float>);
template double parse_number(const std::string&, const std::string&, Bounds<double>);

Setting Setting::toggle(const std::string& name, bool& member) {
  return {.name = name,
          .type = Type::kToggle,
          .get = [&member] { return Values{member ? "true" : "false"}; },
          .set = from_last([&member](const std::string& text) { member = is_on(text); }),
          .enabled = &member};
}

Setting Setting::text(const std::string& name, std::string& member) {
  return {name, Type::kText, [&member] { return Values{member}; },
          from_last([&member](const std::string& text) { member = text; })};
}

Setting Setting::texts(const std::string& name, std::vector<std::string>& member) {
  return {name, Type::kTexts, [&member] { return member; },
          [&member](const Values& values) { member = values; }};
}

template <Number T>
Setting Setting::number(const std::string& name, T& member, Bounds<T> bounds) {
  return {name, kNumberType<T>, [&member] { return Values{fmt::to_string(member)}; },
          from_last([&member, name, bounds](const std::string& text) {
            member = parse_number(name, text, bounds);
          })};
}
template Setting Setting::number(const std::string&, int64_t&, Bounds<int64_t>);
template Setting Setting::number(const std::string&, float&, Bounds<float>);
template Setting Setting::number(const std::string&, double&, Bounds<double>);

template <class T>
Setting Setting::number(const std::string& name, std::optional<T>& member, Bounds<T> bounds) {
  return {name, kNumberType<T>,
          [&member] { return member ? Values{fmt::to_string(*member)} : Values{}; },
          from_last([&member, name, bounds](const std::string& text) {
            member = parse_number(name, text, bounds);
          })};
}
template Setting Setting::number(const std::string&, std::optional<int64_t>&, Bounds<int64_t>);
template Setting Setting::number(const std::string&, std::optional<double>&, Bounds<double>);

Setting Setting::repeated(const std::string& name, std::vector<std::string>& member) {
  Setting setting = texts(name, member);
  setting.type = Type::kRepeated;
  return setting;
}

Setting Setting::numbers(const std::string& name, std::vector<double>& member,
                         Bounds<double> bounds) {
  const auto format = [&member] {
    Values values;
    for (const double number : member) values.push_back(fmt::to_string(number));
    return values;
  };
  const auto parse = [&member, name, bounds](const Values& values) {
    member.clear();
    for (const std::string& text : values) member.push_back(parse_number(name, text, bounds));
  };
  return {name, Type::kReals, format, parse};
}

Setting Setting::number_or_auto(const std::string& name, std::optional<int64_t>& member,
                                Bounds<int64_t> bounds) {
  return {
      name, Type::kText, [&member] { return Values{member ? fmt::to_string(*member) : "auto"}; },
      from_last([&member, name, bounds](const std::string& text) {
        member = text == "auto" ? std::nullopt : std::optional(parse_number(name, text, bounds));
      })};
}

Setting Setting::choice_by_index(const std::string& name, std::span<const std::string_view> names,
                                 const std::function<std::size_t()>& get_index,
                                 const std::function<void(std::size_t)>& set_index) {
  const Values valid(names.begin(), names.end());
  // An enum's value that has no name shows as its number, which `parse` then rejects.
  const auto format = [valid, get_index] {
    const std::size_t index = get_index();
    return Values{index < valid.size() ? valid[index] : fmt::to_string(index)};
  };
  const auto parse = [name, valid, set_index](const std::string& text) {
    const auto found = std::find(valid.begin(), valid.end(), text);
    if (found == valid.end())
      reject("{} {}: expected one of {}", name, text, fmt::join(valid, ", "));
    set_index(found - valid.begin());
  };
  return {name, Type::kChoice, format, from_last(parse), valid};
}

Setting Setting::with(Scope other) const {
  Setting copy = *this;
  copy.scope = other;
  return copy;
}

Setting Setting::with(OnResume other) const {
  Setting copy = *this;
  copy.on_resume = other;
  return copy;
}

Setting Setting::says(std::string text) const {
  Setting copy = *this;
  copy.help = std::move(text);
  return copy;
}

SettingsTable under_heading(const std::string& heading, SettingsTable rows) {
  for (Setting& row : rows) row.heading = heading;
  return rows;
}

SettingsTable joined(std::initializer_list<SettingsTable> tables) {
  SettingsTable all;
  for (const SettingsTable& table : tables) all.insert(all.end(), table.begin(), table.end());
  return all;
}

SettingsTable rows_named(const SettingsTable& table,
                         std::initializer_list<std::string_view> names) {
  SettingsTable rows;
  for (const std::string_view name : names) {
    const Setting* row = find_setting(table, name);
    if (row == nullptr) fail("there is no row for the setting {}", name);
    rows.push_back(*row);
  }
  return rows;
}

void set_flags(const SettingsTable& table, const std::map<std::string, Setting::Values>& flags) {
  for (const auto& [name, values] : flags) {
    const Setting* setting = find_setting(table, name);
    if (setting == nullptr) {
      Values names(table.size());
      std::ranges::transform(table, names.begin(), &Setting::name);
      reject("there is no flag {}{}", name, suggestion_for(name, names));
    }
    const bool is_toggle = setting->type == Setting::Type::kToggle;
    if (is_toggle && !values.empty() && values != Values{"false"})
      reject("{} takes no value, other than false", name);
    if (!is_toggle && (values.empty() || (values.size() > 1 && !setting->takes_list())))
      reject("{} has {} values", name, values.size());
    setting->set(values.empty() ? Values{"true"} : values);
  }
}

void check_ranges(const SettingsTable& table) {
  // Parsing a value's own text applies the checks that its flag has.
  for (const Setting& setting : table) setting.set(setting.get());
}

const Setting* find_setting(const SettingsTable& table, std::string_view name) {
  const auto found = std::find_if(table.begin(), table.end(),
                                  [&](const Setting& setting) { return setting.name == name; });
  return found == table.end() ? nullptr : &*found;
}

}  // namespace kiln
