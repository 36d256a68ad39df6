#include "model/families/config_fields.h"

#include <fmt/format.h>
#include <algorithm>

namespace kiln {

int64_t ConfigFields::whole(const char* field, int64_t otherwise, int64_t low) const {
  return has(field) ? whole_number(json_[field], low, INT32_MAX, source_, field) : otherwise;
}

double ConfigFields::real(const char* field, double otherwise) const {
  if (has(field) && !json_[field].is_number()) refuse(field, "expected a number");
  return has(field) ? json_[field].get<double>() : otherwise;
}

bool ConfigFields::flag(const char* field, bool otherwise) const {
  if (has(field) && !json_[field].is_boolean()) refuse(field, "expected true or false");
  return has(field) ? json_[field].get<bool>() : otherwise;
}

std::size_t ConfigFields::choice(const char* field, std::span<const std::string_view> names) const {
  if (!has(field)) return 0;
  const auto found =
      std::ranges::find(names, json_[field].is_string() ? json_[field].get<std::string>() : "");
  if (found == names.end())
    refuse(field, fmt::format("and kiln computes only {}", fmt::join(names, ", ")));
  return found - names.begin();
}

ConfigFields ConfigFields::object(const char* field) const {
  if (has(field) && !json_[field].is_object()) refuse(field, "expected an object");
  return {has(field) ? json_[field] : ParsedJson::object(), source_};
}

void ConfigFields::require(const char* field, const std::vector<ParsedJson>& values) const {
  if (has(field) && std::ranges::count(values, json_[field]) == 0)
    refuse(field, "and kiln computes only " + excerpt(values.front()));
}

void ConfigFields::refuse(const std::string& field, std::string_view why) const {
  reject("{}: {} is {}, {}", source_, field, excerpt(json_.value(field, ParsedJson())), why);
}

}  // namespace kiln
