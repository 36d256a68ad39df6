#pragma once

#include <span>

#include "system/json.h"

namespace kiln {

/// The fields of one JSON object in a config.json, where null counts as absent. A value of the
/// wrong type is refused by its name.
class ConfigFields {
 public:
  ConfigFields(ParsedJson json, std::string source)
      : json_(std::move(json)), source_(std::move(source)) {}

  [[nodiscard]] const ParsedJson& json() const { return json_; }
  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] bool has(const char* field) const {
    return json_.contains(field) && !json_[field].is_null();
  }
  [[nodiscard]] int64_t whole(const char* field, int64_t otherwise, int64_t low = 1) const;
  /// For a field in which null is not the same as absent, and means 0.
  [[nodiscard]] int64_t whole_or_null(const char* field, int64_t otherwise) const {
    return whole(field, json_.contains(field) ? 0 : otherwise);
  }
  [[nodiscard]] double real(const char* field, double otherwise) const;
  [[nodiscard]] bool flag(const char* field, bool otherwise) const;
  /// The index of the field's value among `names`, or 0 if it is absent.
  [[nodiscard]] std::size_t choice(const char* field,
                                   std::span<const std::string_view> names) const;
  /// The fields of a nested object, of which an absent one has none.
  [[nodiscard]] ConfigFields object(const char* field) const;

  /// Refuses the field unless it is absent or has one of the values that kiln computes.
  void require(const char* field, const std::vector<ParsedJson>& values) const;
  [[noreturn]] void refuse(const std::string& field, std::string_view why) const;

 private:
  ParsedJson json_;
  std::string source_;
};

}  // namespace kiln
