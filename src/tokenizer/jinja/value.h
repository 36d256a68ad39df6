#pragma once

// The values of a template, which behave as Python's do. Faults are thrown as InputError.

#include <memory>
#include <optional>

#include "tokenizer/jinja/text.h"

namespace kiln::jinja {

enum class Kind : uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInt,
  kFloat,
  kString,
  kList,
  kTuple,
  kGenerator,  ///< What `select` and `map` give. It is true even if it is empty.
  kDict,
  // No container may hold the rest, so values form no cycles, and no macro outlives its scope.
  kNamespace,
  kLoop,
  kFunction,  ///< Its text is its name. A method's one item is its object.
  kMacro,
};

/// Copies are cheap. Only a namespace can change once it is made.
class Value {
 public:
  Value() = default;
  Value(Text text);
  explicit Value(std::string_view text) : Value(Text(text)) {}
  static Value none() { return {Kind::kNone, 0}; }
  static Value boolean(bool value) { return {Kind::kBool, value ? 1 : 0}; }
  static Value integer(int64_t value) { return {Kind::kInt, value}; }
  /// `spelling` is for a whole number that is too large for 64 bits.
  static Value real(double value, std::string_view spelling = {});
  static Value list(std::vector<Value> items, Kind kind = Kind::kList);
  /// Of equal keys, the first keeps its place and the last gives the value.
  static Value dict(const std::vector<Value>& keys, const std::vector<Value>& items,
                    Kind kind = Kind::kDict);
  static Value function(std::string_view name, std::vector<Value> object = {});
  /// The same contents as another kind: a list as a loop at an index, or a name as undefined.
  [[nodiscard]] Value as(Kind kind, int64_t number = 0) const;

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is(Kind kind) const { return kind_ == kind; }
  [[nodiscard]] bool is_null() const { return kind_ <= Kind::kNone; }
  [[nodiscard]] bool is_whole() const { return is(Kind::kBool) || is(Kind::kInt); }
  [[nodiscard]] bool is_number() const { return is_whole() || is(Kind::kFloat); }
  [[nodiscard]] bool is_list() const { return kind_ >= Kind::kList && kind_ <= Kind::kGenerator; }
  [[nodiscard]] bool is_true() const;

  /// A whole number, a loop's index, a macro's number, or 1 for a string that is marked `safe`.
  [[nodiscard]] int64_t number() const { return number_; }
  [[nodiscard]] double to_double() const;
  // These three are empty for kinds that have none.
  [[nodiscard]] const Text& text() const;
  [[nodiscard]] const std::vector<Value>& items() const;
  [[nodiscard]] const std::vector<Value>& keys() const;
  [[nodiscard]] const std::string& bytes() const { return text().bytes; }
  /// About the bytes that it would take if no part of it were shared.
  [[nodiscard]] std::size_t weight() const;

  /// A dict's or a namespace's entry. It is null if there is none.
  [[nodiscard]] const Value* find(const Value& key) const;
  /// The item with this name, or an undefined value.
  [[nodiscard]] Value operator[](std::string_view key) const;
  /// Sets a namespace's entry, for all of its copies.
  void assign(const Value& key, const Value& item) const;

  /// What a `for` goes through: items, keys or characters.
  [[nodiscard]] std::vector<Value> elements() const;
  /// A copy in which all strings, keys too, have this origin.
  [[nodiscard]] Value with_origin(Origin origin) const;

  bool operator==(const Value& other) const;
  [[nodiscard]] bool is_less(const Value& other) const;

  /// "a string", "a list" and so on, for messages.
  [[nodiscard]] std::string described() const;
  /// These reject a value of another kind.
  [[nodiscard]] int64_t expect_whole() const;
  [[nodiscard]] const Text& expect_text() const;

 private:
  struct Contents;

  Value(Kind kind, int64_t number) : kind_(kind), number_(number) {}
  [[nodiscard]] const Contents& contents() const;
  void account_for(const Value& part) const;

  Kind kind_ = Kind::kUndefined;
  int64_t number_ = 0;  ///< A float keeps its bits here.
  std::shared_ptr<Contents> contents_;
};

}  // namespace kiln::jinja
