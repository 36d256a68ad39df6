#include "infer/json_schema.h"
#include <algorithm>
#include <set>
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

/// Whether a oneOf refers to objects that each require another constant in the discriminator's
/// property, as pydantic's tagged unions do. XGrammar sees that only where there is no `$ref`.
bool is_tagged_union(const Json& schema, const Json& root) {
  if (!schema.contains("oneOf") || !schema.contains("discriminator")) return false;
  const std::string name = schema["discriminator"].at("propertyName");
  const Json::json_pointer tag = Json::json_pointer("/properties") / name / "const";
  std::set<Json> tags;
  return std::ranges::all_of(schema["oneOf"], [&](const Json& choice) {
    const std::string ref = choice.value("$ref", "");
    if (!ref.starts_with("#/")) return false;
    const Json& object = root.at(Json::json_pointer(ref.substr(1)));
    if (!object.contains("required") || !object.contains(tag)) return false;
    const Json& required = object["required"];
    return object.value("type", Json()) == "object" &&
           std::find(required.begin(), required.end(), name) != required.end() &&
           tags.insert(object[tag]).second;
  });
}

// NOLINTNEXTLINE(misc-no-recursion): schemas nest, and the parser has limited how deep.
void prepare(Json& schema, const Json& root) {
  if (!schema.is_object()) return;
  reject_dropped_keywords(schema);
  if (is_tagged_union(schema, root)) {
    Json choices = std::move(schema["oneOf"]);
    schema.erase("oneOf");
    schema["anyOf"] = std::move(choices);
  }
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
    if (schema.contains(single)) prepare(schema[single], root);
  }
  for (const char* several : {"properties", "patternProperties", "$defs", "definitions",
                              "prefixItems", "anyOf", "oneOf", "allOf"}) {
    if (!schema.contains(several)) continue;
    for (Json& part : schema[several]) prepare(part, root);
  }
}

}  // namespace

Json checked_schema(const jinja::Value& schema) try {
  if (!schema.is(jinja::Kind::kDict))
    reject("the schema is {}, expected an object", schema.described());
  const std::string text = jinja::to_json(schema, {.comma = ",", .colon = ":"}).bytes;
  if (text.size() > kLargestSchema)
    reject("the schema has {} bytes, and the limit is {}", text.size(), kLargestSchema);
  const Json root = Json::parse(text);
  Json json = root;
  prepare(json, root);
  return json;
} catch (const Json::exception& error) {
  reject_json("the schema", error);
}

}  // namespace kiln
