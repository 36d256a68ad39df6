#include "infer/json_schema.h"
#include <algorithm>
#include "tokenizer/jinja/format.h"

namespace kiln {
namespace {

using Keywords = std::initializer_list<const char*>;

/// The first of these that a schema has, or null.
const char* first_of(const Json& schema, Keywords keywords) {
  const auto* found =
      std::ranges::find_if(keywords, [&](const char* name) { return schema.contains(name); });
  return found == keywords.end() ? nullptr : *found;
}

bool has_type(const Json& schema, const char* name) {
  const Json type = schema.value("type", Json());
  return std::find(type.begin(), type.end(), name) != type.end();
}

/// XGrammar follows only the first of a schema's `$ref`, lists of choices and other constraints.
void reject_dropped_keywords(const Json& schema) {
  const char* unknown =
      first_of(schema, {"not", "if", "dependentRequired", "dependentSchemas", "dependencies",
                        "contains", "$dynamicRef", "$recursiveRef", "additionalItems"});
  if (schema.value("uniqueItems", Json()) == true) unknown = "uniqueItems";
  if (unknown != nullptr) reject("the schema has {}, which kiln cannot hold an answer to", unknown);

  const char* of_values =
      first_of(schema, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
                        "minLength", "maxLength", "pattern"});
  const char* of_containers =
      first_of(schema, {"properties", "required", "additionalProperties", "patternProperties",
                        "propertyNames", "minProperties", "maxProperties", "items", "prefixItems",
                        "minItems", "maxItems"});
  const char* constraint = of_values != nullptr ? of_values : of_containers;
  for (const char* keyword : {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"}) {
    // A constant is its own choice, and pydantic writes it as both.
    if (!schema.contains(keyword) ||
        (std::string_view(keyword) == "const" && schema.contains("enum")))
      continue;
    if (constraint != nullptr)
      reject("the schema has {} beside {}, and kiln can hold an answer to only one of them",
             keyword, constraint);
    constraint = keyword;
  }
  const bool implies_type =
      first_of(schema, {"properties", "additionalProperties", "items", "prefixItems"}) != nullptr;
  if ((of_values != nullptr || of_containers != nullptr) && !implies_type &&
      !schema.contains("type"))
    reject("the schema has {} with no type", constraint);
}

// NOLINTNEXTLINE(misc-no-recursion): schemas nest, and the parser has limited how deep.
void prepare(Json& schema) {
  if (!schema.is_object()) return;
  reject_dropped_keywords(schema);
  // XGrammar writes only the properties and items that a schema describes, even if it requires
  // more.
  const Json required = schema.value("required", Json());
  if (has_type(schema, "object") &&
      first_of(schema, {"properties", "patternProperties"}) == nullptr)
    schema.emplace("additionalProperties", true);
  for (const Json& name : required) {
    if (!name.is_string()) reject("the schema's required must list names");
    Json others = schema.value("additionalProperties", Json(true));
    schema["properties"].emplace(name.get<std::string>(), std::move(others));
  }
  if (has_type(schema, "array") && !schema.contains("prefixItems")) schema.emplace("items", true);

  for (const char* single : {"items", "additionalProperties", "propertyNames", "unevaluatedItems",
                             "unevaluatedProperties"}) {
    if (schema.contains(single)) prepare(schema[single]);
  }
  for (const char* several : {"properties", "patternProperties", "$defs", "definitions",
                              "prefixItems", "anyOf", "oneOf", "allOf"}) {
    if (!schema.contains(several)) continue;
    for (Json& part : schema[several]) prepare(part);
  }
}

}  // namespace

Json checked_schema(const jinja::Value& schema) try {
  if (!schema.is(jinja::Kind::kDict))
    reject("the schema is {}, expected an object", schema.described());
  const std::string text = jinja::to_json(schema, {.comma = ",", .colon = ":"}).bytes;
  if (text.size() > kLargestSchema)
    reject("the schema has {} bytes, and the limit is {}", text.size(), kLargestSchema);
  Json json = Json::parse(text);
  prepare(json);
  return json;
} catch (const Json::exception& error) {
  reject_json("the schema", error);
}

}  // namespace kiln
