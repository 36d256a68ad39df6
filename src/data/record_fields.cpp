#include "data/record_fields.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/parse.h"
#include "data/records.h"
#include "tokenizer/jinja/builtins.h"
#include "tokenizer/jinja/format.h"

namespace kiln {
namespace {

bool may_mark_bad_answer(const jinja::Value& value) {
  const std::string text = lower_case(jinja::stripped(jinja::to_string(value).bytes(), true, true));
  return !truth_of(value).value_or(true) || parse_exactly<double>(text).value_or(0) < 0 ||
         jinja::is_among(text, " bad rejected undesirable incorrect wrong ");
}

}  // namespace

std::optional<bool> truth_of(const jinja::Value& value) {
  const std::string text = lower_case(jinja::stripped(jinja::to_string(value).bytes(), true, true));
  const std::optional<double> number = parse_exactly<double>(text);
  if (text == "true" || text == "yes" || number == 1.0) return true;
  if (text == "false" || text == "no" || number == 0.0) return false;
  return std::nullopt;
}

bool RecordField::is_filled() const {
  if (!value.is(jinja::Kind::kString)) return value.is_number() || value.is_true();
  const std::string_view text = jinja::stripped(value.bytes(), true, true);
  return !text.empty() && text != "[]" && text != "{}";
}

RecordFields::RecordFields(const jinja::Value& dict, const FieldNames& ignored) {
  for (std::size_t i = 0; i < dict.keys().size(); ++i) {
    const std::string& name = dict.keys()[i].bytes();
    const auto is_it = [&](const std::string& other) { return is_same_name(name, other); };
    fields_.push_back({name, normal_name(name), dict.items()[i], FieldRole::kNone,
                       std::ranges::any_of(ignored, is_it)});
  }
}

RecordFields::List RecordFields::present(const FieldNames& names) {
  List found;
  for (const std::string& name : names) {
    auto field = std::ranges::find(fields_, name, &RecordField::name);
    if (field == fields_.end())
      field = std::ranges::find(fields_, normal_name(name), &RecordField::key);
    if (field != fields_.end() && field->role == FieldRole::kNone && !field->is_ignored)
      found.push_back(&*field);
  }
  return found;
}

RecordFields::List RecordFields::filled(const FieldNames& names) {
  List found = present(names);
  std::erase_if(found, [](const RecordField* field) { return !field->is_filled(); });
  return found;
}

void RecordFields::refuse(const FieldNames& names, std::string_view problem) {
  if (const List found = filled(names); !found.empty())
    reject(R"(its "{0}" {1}; --ignore-field "{0}" leaves it out)", found[0]->name, problem);
}

jinja::Value RecordFields::unread() const {
  std::vector<jinja::Value> keys;
  std::vector<jinja::Value> values;
  for (const RecordField& field : fields_) {
    if (field.role != FieldRole::kNone) continue;
    keys.emplace_back(field.name);
    values.push_back(field.value);
  }
  return jinja::Value::dict(keys, values);
}

std::string string_in(const RecordField& field) {
  const jinja::Value& value = field.value;
  if (value.is(jinja::Kind::kString) || value.is_number()) return jinja::to_string(value).bytes();
  if (!value.is_null()) {
    reject(
        "expected a string as its \"{}\", found {}; if it is meant as JSON, store that in a string",
        field.name, value.described());
  }
  return "";
}

bool has_content(const RecordField* field) {
  return field->is_filled() || !jinja::stripped(field->value.bytes(), true, false).empty();
}

std::string joined_text(const RecordFields::List& fields) {
  std::string text;
  for (const RecordField* field : fields) {
    const std::string part = string_in(*field);
    text += (text.empty() || part.empty() ? "" : "\n\n") + part;
  }
  return text;
}

// NOLINTNEXTLINE(misc-no-recursion): values have a limit to their depth.
bool repeats(std::string_view text, const jinja::Value& value) {
  for (const jinja::Value& item : value.items()) {
    if (!repeats(text, item)) return false;
  }
  if (!value.is(jinja::Kind::kString) && !value.is_number()) return true;
  return text.find(jinja::stripped(jinja::to_string(value).bytes(), true, true)) !=
         std::string_view::npos;
}

std::optional<bool> read_loss_marks(RecordFields& fields, const std::string& label_field) {
  std::optional<bool> learns;
  const auto read = [&](const FieldNames& names, bool yes) {
    for (RecordField* field : fields.filled(names)) {
      const std::optional<bool> truth = truth_of(field->value);
      if (!truth) {
        fields.refuse({field->name},
                      "may say what to learn from, and must be 0 or 1, or false or true");
      }
      field->role = FieldRole::kLabel;
      learns = learns.value_or(true) && truth == yes;
    }
  };
  if (!label_field.empty()) read({label_field}, true);
  read(usual_fields::loss_marks, true);
  read(usual_fields::skip_marks, false);
  fields.refuse(usual_fields::masks,
                "may say what to learn from, in a way that kiln does not read");
  for (const RecordField* field : fields.filled(usual_fields::labels)) {
    if (!may_mark_bad_answer(field->value)) continue;
    reject(R"(its "{0}" is {1}, which may mark an answer to avoid; --label-field "{0}" leaves out )"
           R"(the answers with false or 0, and --ignore-field "{0}" trains on all)",
           field->name, jinja::to_json(field->value).bytes);
  }
  return learns;
}

void FieldTally::add(FieldRole role, const std::string& name) {
  // Some data sets have keys that differ in every record.
  constexpr std::size_t kMostUnused = 256;
  const auto is_it = [&](const auto& entry) { return entry.first == role && entry.second == name; };
  if ((role != FieldRole::kNone || seen_.size() < kMostUnused) &&
      std::ranges::none_of(seen_, is_it))
    seen_.emplace_back(role, name);
}

void FieldTally::add(const FieldTally& other) {
  for (const auto& [role, name] : other.seen_) add(role, name);
}

bool FieldTally::has(FieldRole role, const std::string& name) const {
  return std::ranges::any_of(seen_, [&](const auto& entry) {
    return entry.first == role && is_same_name(entry.second, name);
  });
}

FieldUse FieldTally::result() const {
  constexpr std::array<std::pair<FieldRole, std::string_view>, 7> kRoles{
      {{FieldRole::kSystem, "the system prompt (--system-field)"},
       {FieldRole::kChat, "the chat (--messages-field)"},
       {FieldRole::kPrompt, "the prompt (--prompt-field)"},
       {FieldRole::kAnswer, "the answer (--completion-field)"},
       {FieldRole::kTools, "the tools (--tools-field)"},
       {FieldRole::kLabel, "whether to learn (--label-field)"},
       {FieldRole::kOther, "earlier turns or settings"}}};
  const auto names_with = [&](FieldRole wanted) {
    FieldNames names;
    for (const auto& [role, name] : seen_) {
      if (role == wanted) names.push_back(name);
    }
    return names;
  };
  FieldUse use{"", names_with(FieldRole::kNone)};
  for (const auto& [role, meaning] : kRoles) {
    const FieldNames names = names_with(role);
    if (names.empty()) continue;
    use.summary += fmt::format("{}{} as {}", use.summary.empty() ? "fields read: " : "; ",
                               quoted_names(names), meaning);
    for (const std::string& name : names) std::erase(use.unused, name);
  }
  if (!use.unused.empty()) {
    use.summary += fmt::format("{}fields not used: \"{:.80}\"", use.summary.empty() ? "" : "\n",
                               fmt::join(use.unused, "\", \""));
  }
  return use;
}

}  // namespace kiln
