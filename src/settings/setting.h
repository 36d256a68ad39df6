#pragma once

// A `Setting` is one row: a member of a settings struct with its name, its valid values, its help
// and what a resume does with it. Flags, TOML, the library and a run's stored settings all read it.

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace kiln {

template <class T>
concept Number = std::is_arithmetic_v<T>;

/// The range of a number. Both ends are included.
template <class T>
struct Bounds {
  T low, high;
};
inline constexpr Bounds<int64_t> kPositive{1, int64_t{1} << 40};
inline constexpr Bounds<int64_t> kCount{0, int64_t{1} << 40};
/// The range of a tensor's dimension. It is small enough that a product of a few cannot overflow.
inline constexpr Bounds<int64_t> kExtent{1, int64_t{1} << 20};

/// Parses a decimal number within bounds, or rejects it under the flag's name. T is int64_t, float
/// or double.
template <class T>
[[nodiscard]] T parse_number(const std::string& flag, const std::string& text, Bounds<T> bounds);

/// One row of a table of settings. It refers to the member, which must outlive it and its copies.
struct Setting {
  enum class Type : uint8_t { kToggle, kText, kTexts, kRepeated, kChoice, kInteger, kReal, kReals };

  /// Says whether a run stores the setting, and whether all ranks must have the same value.
  enum class Scope : uint8_t {
    kRun,      ///< It is stored, and the ranks compare it.
    kPath,     ///< It is stored. Paths differ between machines, so ranks compare the contents.
    kProcess,  ///< It applies to one start of the program, and is neither stored nor compared.
  };

  /// Says what happens if a run is resumed with another value.
  enum class OnResume : uint8_t {
    kChanges,    ///< The steps that are left take it. A finished run refuses it.
    kReadsData,  ///< As kChanges, if the data still has its checksum.
    kFixed,     ///< It is refused: a step would get other rows, or the saved state would not match.
    kOfTheJob,  ///< It says only where or how the run is carried out, so a finished run takes it
                ///< too.
  };

  using Values = std::vector<std::string>;

  static Setting toggle(const std::string& name, bool& member);
  static Setting text(const std::string& name, std::string& member);
  static Setting texts(const std::string& name, std::vector<std::string>& member);
  /// A list whose flag takes one value each time that it is given.
  static Setting repeated(const std::string& name, std::vector<std::string>& member);
  static Setting numbers(const std::string& name, std::vector<double>& member,
                         Bounds<double> bounds);
  template <Number T>
  static Setting number(const std::string& name, T& member, Bounds<T> bounds);
  template <class T>
  static Setting number(const std::string& name, std::optional<T>& member, Bounds<T> bounds);
  /// A whole number, or the word `auto`, which empties the member.
  static Setting number_or_auto(const std::string& name, std::optional<int64_t>& member,
                                Bounds<int64_t> bounds);
  /// `names` has the name of each of the enum's values, in their order.
  template <class Enum>
  static Setting choice(const std::string& name, Enum& member,
                        std::span<const std::string_view> names) {
    return choice_by_index(
        name, names, [&member] { return static_cast<std::size_t>(member); },
        [&member](std::size_t index) { member = static_cast<Enum>(index); });
  }

  // Each of these returns a copy with one member set.
  [[nodiscard]] Setting with(Scope other) const;
  [[nodiscard]] Setting with(OnResume other) const;
  [[nodiscard]] Setting says(std::string text) const;

  [[nodiscard]] bool takes_list() const {
    return type == Type::kTexts || type == Type::kRepeated || type == Type::kReals;
  }

  std::string name;  ///< The flag, such as "--steps". A run stores the value under this name too.
  Type type = Type::kText;
  /// Returns the member's value as text, or nothing for an empty list or an unset optional.
  std::function<Values()> get;
  /// Parses text into the member, or rejects it. Unless the member is a list, the last value
  /// counts.
  std::function<void(const Values&)> set;
  Values choices{};         ///< The valid names, for a choice.
  bool* enabled = nullptr;  ///< The member itself, for a toggle.
  Scope scope = Scope::kRun;
  OnResume on_resume = OnResume::kChanges;
  std::string help{};
  std::string heading{};  ///< The section of the help that lists it.

 private:
  static Setting choice_by_index(const std::string& name, std::span<const std::string_view> names,
                                 const std::function<std::size_t()>& get_index,
                                 const std::function<void(std::size_t)>& set_index);
};

using SettingsTable = std::vector<Setting>;

/// Returns the rows with their heading set.
[[nodiscard]] SettingsTable under_heading(const std::string& heading, SettingsTable rows);
[[nodiscard]] SettingsTable joined(std::initializer_list<SettingsTable> tables);
/// Returns the rows that have these names, in this order. Each must be in the table.
[[nodiscard]] SettingsTable rows_named(const SettingsTable& table,
                                       std::initializer_list<std::string_view> names);

/// Returns the names of the members that differ from their defaults. `Settings` has a `table_of`.
template <class Settings>
[[nodiscard]] std::vector<std::string> changed_names(Settings settings) {
  Settings defaults;
  const SettingsTable default_rows = table_of(defaults);
  const SettingsTable rows = table_of(settings);
  std::vector<std::string> names;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (rows[i].get() != default_rows[i].get()) names.push_back(rows[i].name);
  }
  return names;
}

/// Gives the rows these values, by their names. A toggle is turned on by no value, or off by false.
void set_flags(const SettingsTable& table, const std::map<std::string, Setting::Values>& flags);

/// Rejects a member that is out of range, with the message that its flag would get.
void check_ranges(const SettingsTable& table);

/// Returns the row with this name, or null if there is none.
[[nodiscard]] const Setting* find_setting(const SettingsTable& table, std::string_view name);

}  // namespace kiln
