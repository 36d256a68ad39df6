#include "data/example_forms.h"

#include <algorithm>

#include "data/record_turns.h"
#include "data/records.h"
#include "tokenizer/jinja/builtins.h"

namespace kiln {
namespace {

using jinja::Kind;
using jinja::Value;
using Fields = RecordFields::List;
using Turns = std::vector<Message>;

[[noreturn]] void reject_rivals(const RecordField& first, const RecordField& second,
                                std::string_view part, std::string_view flag) {
  const bool joins = flag == "--prompt-field" || flag == "--completion-field";
  reject(R"(both "{}" and "{}" could be its {}, and they differ; {} names the one to read{})",
         first.name, second.name, part, flag, joins ? ", and joins them if it is given twice" : "");
}

}  // namespace

/// The reading of one record.
class ExampleForms::Reading {
 public:
  Reading(const ExampleForms& forms, const Value& record)
      : forms_(forms), options_(forms.options_), fields_(record, options_.ignored_fields) {
    // A field that a flag names has that role, whatever its name would otherwise say.
    for (const bool is_given : {true, false}) {
      const auto claim = [&](const Part& part, FieldRole role, Fields& found) {
        if (part.is_given != is_given) return;
        found = fields_.present(part.names);
        for (RecordField* field : found) field->role = is_given ? role : FieldRole::kNone;
      };
      claim(forms.messages_, FieldRole::kChat, chats_);
      claim(forms.prompt_, FieldRole::kPrompt, prompts_);
      claim(forms.input_, FieldRole::kPrompt, inputs_);
      claim(forms.completion_, FieldRole::kAnswer, answers_);
      claim(forms.system_, FieldRole::kSystem, systems_);
      claim(forms.tools_, FieldRole::kTools, tools_);
    }
    std::erase_if(chats_, [](const RecordField* field) { return !field->is_filled(); });
    if (forms.prompt_.is_given || forms.input_.is_given ||
        (forms.completion_.is_given && !forms.messages_.is_given &&
         std::ranges::any_of(prompts_, has_content)))
      chats_.clear();
  }

  [[nodiscard]] bool has_form() const {
    const bool has_prompt = !prompts_.empty() || !inputs_.empty();
    return !chats_.empty() || (!forms_.messages_.is_given && has_prompt && !answers_.empty());
  }
  [[nodiscard]] bool has_preference() { return !fields_.filled(usual_fields::preferences).empty(); }
  [[nodiscard]] bool has_text() {
    const Fields text = fields_.present({"text"});
    return !options_.names_fields() && !text.empty() && !text[0]->value.is_null();
  }

  Conversation read(const FieldNames& unread_columns, FieldTally& tally) {
    check_form(unread_columns);
    result_.is_wanted = read_loss_marks(fields_, options_.label_field).value_or(true);
    chats_.empty() ? read_pair() : read_chat();
    add_history();
    add_system();
    add_tools_and_variables();
    check_label();
    check_nothing_is_lost();
    Turns& turns = result_.messages;
    result_.is_plain_pair = result_.is_plain_pair && turns.size() == 2 && result_.tools.is_null() &&
                            !result_.variables.is_true();
    for (Message& turn : turns) turn.scored = turn.scored && !is_empty_answer(turn);
    // Joined fields are named first, in the order in which they were joined.
    for (const Fields* parts : {&prompts_, &inputs_, &answers_}) {
      for (const RecordField* field : *parts) {
        if (field->role != FieldRole::kNone && field->is_filled())
          tally.add(field->role, field->name);
      }
    }
    for (const RecordField& field : fields_.all()) {
      if (field.is_filled()) tally.add(field.role, field.name);
    }
    for (const std::string& name : unread_columns) tally.add(FieldRole::kNone, name);
    tally.add(turn_tally_);
    return std::move(result_);
  }

 private:
  void check_form(const FieldNames& unread_columns) {
    const auto all_fields = [&] {
      FieldNames names;
      for (const RecordField& field : fields_.all()) names.push_back(field.name);
      names.insert(names.end(), unread_columns.begin(), unread_columns.end());
      return names.empty() ? "none" : quoted_names(names);
    };
    for (const Part* part : {&forms_.messages_, &forms_.prompt_, &forms_.input_,
                             &forms_.completion_, &forms_.system_, &forms_.tools_}) {
      for (const std::string& name : part->names) {
        const auto is_it = [&](const RecordField& field) { return is_same_name(field.name, name); };
        if (part->is_given && std::ranges::none_of(fields_.all(), is_it))
          reject("it has no field \"{}\", only {}", name, all_fields());
      }
    }
    const bool has_choice =
        forms_.completion_.is_given ||
        (!chats_.empty() && std::ranges::count(usual_fields::preferences, chats_[0]->key) > 0);
    if (const Fields pair = fields_.filled(usual_fields::preferences);
        !pair.empty() && !has_choice) {
      reject(R"(its "{0}" belongs to a preference, which kiln train --objective dpo reads; )"
             "for good answers only, --completion-field names the better answer, or "
             "--messages-field if that is a whole "
             R"(chat, and --ignore-field "{0}" leaves it out. Its fields are {1})",
             pair[0]->name, all_fields());
    }
    if (has_form()) return;
    if (has_text()) {
      reject(R"(it has a "text" field and no example, so it is text; its fields are {}, of which )"
             "--messages-field, or --prompt-field and --completion-field, can name some",
             all_fields());
    }
    reject(
        "expected some messages, or a prompt and a completion, and its fields are {}; "
        "--messages-field, --prompt-field and --completion-field name others",
        all_fields());
  }

  Turns turns_in(const RecordField& field) {
    return read_turns(field.value, options_, turn_tally_);
  }

  void read_chat() {
    Turns& turns = result_.messages;
    turns = turns_in(*chats_[0]);
    chats_[0]->role = FieldRole::kChat;
    if (turns.empty()) reject("it has no messages");
    const auto asks = std::ranges::find(turns, "user", &Message::role);
    if (asks != turns.end()) question_ = Value(asks->content.value_or(""));
    for (const RecordField* other : std::span(chats_).subspan(1)) {
      const std::string words = words_in(turns, false) + words_in(turns, true);
      for (const Message& turn : holds_turns(other->value) ? turns_in(*other) : Turns()) {
        if (!repeats(words, Value(turn.content.value_or(""))))
          reject_rivals(*chats_[0], *other, "chat", "--messages-field");
      }
    }
    const bool has_answer = std::ranges::any_of(answers_, has_content);
    if (forms_.completion_.is_given || (has_answer && turns.back().role != "assistant")) {
      add_answer();
    }
    if (!has_answer || forms_.messages_.is_given) return;
    // With a question of its own and an answer, the chat may be only what came before them.
    for (const RecordField* prompt : prompts_) {
      if (!repeats(words_in(turns, false), prompt->value))
        reject_rivals(*chats_[0], *prompt, "example", "--messages-field or --prompt-field");
    }
  }

  /// The fields that make up the user's turn: the instruction, the question and their inputs.
  [[nodiscard]] Fields prompt_parts() const {
    Fields parts;
    for (RecordField* field : prompts_) {
      if (!field->value.is_null()) parts.push_back(field);
    }
    // An input is the prompt only in data that has no field for a prompt.
    if (parts.empty() && !prompts_.empty()) reject("its prompt is null");
    for (RecordField* field : inputs_) {
      if (!field->value.is_null()) parts.push_back(field);
    }
    if (parts.empty()) reject("its prompt is null");
    if (std::ranges::any_of(parts, has_content)) std::erase_if(parts, std::not_fn(has_content));
    return parts;
  }

  /// A "prompt" is often put together from the fields beside it, and at times from the answer too.
  void drop_parts_within_prompt(Fields& parts) const {
    const RecordField& prompt = *parts[0];
    const std::string_view text = prompt.value.bytes();
    const RecordField* last = nullptr;
    std::size_t end = 0;
    std::erase_if(parts, [&](const RecordField* part) {
      if (part == &prompt || part->role != FieldRole::kNone) return false;
      const std::string words(jinja::stripped(string_in(*part), true, true));
      const std::size_t at = text.find(words);
      if (at == std::string_view::npos && std::ranges::count(prompts_, part) > 0)
        reject_rivals(prompt, *part, "prompt", "--prompt-field");
      if (at == std::string_view::npos) return false;
      end = std::max(end, at + words.size());
      if (last == nullptr) last = part;
      return true;
    });
    const auto answer = std::ranges::find_if(answers_, has_content);
    if (last != nullptr && !forms_.prompt_.is_given && answer != answers_.end() &&
        repeats(text.substr(end), (*answer)->value)) {
      reject(R"(its "{}" has both its "{}" and its answer in it; --prompt-field names the field )"
             "with the prompt alone",
             prompt.name, last->name);
    }
  }

  void read_pair() {
    Fields parts = prompt_parts();
    if (holds_turns(parts[0]->value)) {
      result_.messages = turns_in(*parts[0]);
      parts[0]->role = FieldRole::kPrompt;
      for (const RecordField* part : std::span(parts).subspan(1)) {
        if (part->role != FieldRole::kNone ||
            !repeats(words_in(result_.messages, false), part->value)) {
          reject(R"(it has "{0}", and its prompt is a list of messages; )"
                 R"(--ignore-field "{0}" leaves it out)",
                 part->name);
        }
      }
      if (!result_.messages.empty())
        question_ = Value(result_.messages.back().content.value_or(""));
    } else {
      if (parts[0]->key == "prompt") drop_parts_within_prompt(parts);
      const Value first = parts[0]->value;
      std::erase_if(parts, [&, kept = parts[0]](const RecordField* part) {
        return part != kept && part->role == FieldRole::kNone && part->value == first;
      });
      for (RecordField* part : parts) part->role = FieldRole::kPrompt;
      result_.messages.push_back({"user", joined_text(parts)});
      question_ = first;
      prompt_is_text_ = true;
      // Alpaca's form is a chat even for a base model, also where an instruction is empty.
      result_.is_plain_pair =
          parts[0]->key == "prompt" || std::ranges::none_of(prompts_, [](const RecordField* field) {
            return field->key == "instruction" && !field->value.is_null();
          });
    }
    for (const RecordField* other : fields_.filled(usual_fields::other_prompts)) {
      if (!forms_.prompt_.is_given && !repeats(words_in(result_.messages, false), other->value))
        reject_rivals(*parts[0], *other, "prompt", "--prompt-field");
    }
    add_answer();
  }

  /// A string that spells turns may be a table's list, or an answer in JSON. It is a list if it
  /// repeats the prompt, or if it is the assistant's reply to a prompt that is turns too.
  std::optional<Turns> answer_as_turns(const RecordField& answer) {
    if (!holds_turns(answer.value)) return std::nullopt;
    if (!answer.value.is(Kind::kString)) return turns_in(answer);
    Turns turns;
    FieldTally tally;
    try {
      turns = read_turns(answer.value, options_, tally);
    } catch (const InputError&) {
      if (prompt_is_text_) return std::nullopt;
      throw;
    }
    const bool replies = !prompt_is_text_ && turns[0].role == "assistant";
    if (!replies && echo_length(result_.messages, turns) == 0) return std::nullopt;
    turn_tally_.add(tally);
    return turns;
  }

  /// Makes the turns so far a prompt, which is not scored, and appends its answer.
  void add_answer() {
    Fields parts = answers_;
    if (!forms_.completion_.is_given) {
      const auto first = std::ranges::find_if(answers_, has_content);
      parts.assign(1, first == answers_.end() ? answers_[0] : *first);
    }
    for (RecordField* part : parts) part->role = FieldRole::kAnswer;
    Turns& turns = result_.messages;
    std::optional<Turns> answer = parts.size() == 1 ? answer_as_turns(*parts[0]) : std::nullopt;
    result_.is_plain_pair = result_.is_plain_pair && !answer;
    if (!answer) answer = Turns{{"assistant", joined_text(parts)}};
    // Preference data often repeats the prompt's turns in each of its answers.
    const std::size_t echoed = echo_length(turns, *answer);
    if (echoed > 0) {
      turns.clear();
    } else if (!chats_.empty() && turns.back().role == "assistant") {
      reject_rivals(*chats_[0], *parts[0], "answer", "--messages-field alone");
    }
    const std::size_t context = turns.size() + echoed;
    turns.insert(turns.end(), answer->begin(), answer->end());
    for (Message& turn : std::span(turns).first(context)) turn.scored = false;
    if (turns.empty()) reject("it has no messages");
    if (forms_.completion_.is_given) return;
    for (const RecordField* other :
         fields_.filled(all_names({usual_fields::completion, usual_fields::other_answers}))) {
      if (!repeats(words_in(*answer, true), other->value))
        reject_rivals(*parts[0], *other, "answer", "--completion-field");
    }
  }

  void add_history() {
    for (RecordField* field : fields_.filled(usual_fields::history)) {
      Turns earlier;
      try {
        earlier = read_history(field->value, options_, turn_tally_);
      } catch (const InputError& error) {
        reject(R"(its "{0}": {1}; --ignore-field "{0}" leaves it out)", field->name, error.what());
      }
      Turns& turns = result_.messages;
      if (echo_length(earlier, turns) > 0) continue;
      field->role = FieldRole::kOther;
      turns.insert(turns.begin() + (turns[0].role == "system" ? 1 : 0), earlier.begin(),
                   earlier.end());
    }
  }

  /// The first that is filled, or null. The others must be empty or the same.
  static RecordField* only_one(Fields fields, FieldRole role, std::string_view part,
                               std::string_view flag) {
    std::erase_if(fields, [](const RecordField* field) { return !field->is_filled(); });
    for (RecordField* field : fields) {
      if (field->value != fields[0]->value) reject_rivals(*fields[0], *field, part, flag);
      field->role = role;
    }
    return fields.empty() ? nullptr : fields[0];
  }

  void add_system() {
    Turns& turns = result_.messages;
    if (const RecordField* own =
            only_one(systems_, FieldRole::kSystem, "system prompt", "--system-field")) {
      const std::string text = string_in(*own);
      if (turns[0].role != "system") turns.insert(turns.begin(), {"system", text});
      if (turns[0].content != text) {
        reject(R"(it has two system prompts, which differ; --ignore-field "{}" keeps the chat's)",
               own->name);
      }
    }
    if (options_.system.empty()) return;
    if (turns[0].role != "system") turns.insert(turns.begin(), {"system", ""});
    if (turns[0].content.value_or("").empty()) turns[0].content = options_.system;
    result_.has_given_system = turns[0].content == options_.system;
  }

  void add_tools_and_variables() {
    if (const RecordField* tools = only_one(tools_, FieldRole::kTools, "tools", "--tools-field")) {
      result_.tools = read_tools(tools->value);
      if (tools->key == "functions" || (!chats_.empty() && chats_[0]->key == "conversations"))
        result_.tools = wrapped_tools(result_.tools);
    }
    result_.variables = forms_.variables_;
    for (RecordField* field : fields_.filled(usual_fields::variables)) {
      field->role = FieldRole::kOther;
      const Value own = read_template_variables(field->value);
      result_.variables = Value::dict(forms_.variables_.keys(), forms_.variables_.items());
      for (std::size_t i = 0; i < own.keys().size(); ++i)
        result_.variables.assign(own.keys()[i], own.items()[i]);
    }
  }

  void check_label() const {
    const std::string& name = options_.label_field;
    const auto is_it = [&](const RecordField& field) {
      return field.role == FieldRole::kLabel && is_same_name(field.name, name);
    };
    if (!name.empty() && std::ranges::none_of(fields_.all(), is_it) &&
        !turn_tally_.has(FieldRole::kLabel, "turn." + name))
      reject("--label-field is \"{}\", and neither it nor its turns have a value there", name);
  }

  void check_nothing_is_lost() {
    fields_.refuse(usual_fields::media, "is not text, and kiln reads only text");
    fields_.refuse(usual_fields::template_settings,
                   R"(reaches the template only within "chat_template_kwargs")");
    static const FieldNames material =
        all_names({usual_fields::material, usual_fields::input, {"instruction", "text"}});
    for (const RecordField* field : fields_.filled(material)) {
      // "text" is often the whole example, in some model's format.
      if (field->key == "text" && repeats(field->value.bytes(), question_)) continue;
      // `kiln generate` writes each answer as "text" too.
      if (field->key == "text" && std::ranges::any_of(answers_, [&](const RecordField* answer) {
            return answer->value == field->value;
          }))
        continue;
      if (field->key == "instruction" && forms_.prompt_.is_given) continue;
      if (repeats(words_in(result_.messages, false), field->value)) continue;
      const bool can_be_input = chats_.empty() && field->value.is(Kind::kString);
      fields_.refuse({field->name},
                     fmt::format("is not in the prompt, and the answer may depend on it{}",
                                 can_be_input ? "; --input-field adds a field to the prompt" : ""));
    }
  }

  const ExampleForms& forms_;
  const ExampleOptions& options_;
  RecordFields fields_;
  Fields chats_, prompts_, inputs_, answers_, systems_, tools_;
  Value question_;  ///< Words of the user's, by which a copy of the example is known.
  bool prompt_is_text_ = false;
  FieldTally turn_tally_;
  Conversation result_;
};

ExampleForms::Part::Part(const FieldNames& given, const FieldNames& usual)
    : names(given.empty() ? usual : given), is_given(!given.empty()) {}

ExampleForms::Part::Part(const std::string& given, const FieldNames& usual)
    : Part(given.empty() ? FieldNames() : FieldNames{given}, usual) {}

ExampleForms::ExampleForms(const ExampleOptions& options)
    : options_(options),
      messages_(options.messages_field, usual_fields::messages),
      prompt_(options.prompt_fields, usual_fields::prompt),
      input_(options.input_fields, usual_fields::input),
      completion_(options.completion_fields, usual_fields::completion),
      system_(options.system_field, usual_fields::system),
      tools_(options.tools_field, usual_fields::tools) {
  if (messages_.is_given && (prompt_.is_given || input_.is_given))
    reject("--messages-field excludes --prompt-field and --input-field");
  FieldNames named = options.ignored_fields;
  for (const Part* part : {&messages_, &prompt_, &input_, &completion_, &system_, &tools_}) {
    for (const std::string& name : part->is_given ? part->names : FieldNames()) {
      if (std::ranges::any_of(named, [&](const auto& other) { return is_same_name(name, other); }))
        reject("the field \"{}\" is named twice by the flags, and can be read only once", name);
      named.push_back(name);
    }
  }
  try {
    variables_ = read_template_variables(Value(options.template_variables));
  } catch (const InputError& error) {
    reject("--chat-template-kwargs: {}", error.what());
  }
}

FieldNames ExampleForms::main_fields() const {
  FieldNames given;
  for (const Part* part : {&messages_, &prompt_, &completion_}) {
    if (part->is_given) given.insert(given.end(), part->names.begin(), part->names.end());
  }
  if (!given.empty()) return given;
  return all_names(
      {messages_.names, prompt_.names, completion_.names, input_.names, {"chosen", "text"}});
}

FieldNames ExampleForms::other_fields() const {
  namespace usual = usual_fields;
  FieldNames names = all_names({messages_.names,
                                prompt_.names,
                                input_.names,
                                completion_.names,
                                system_.names,
                                tools_.names,
                                usual::prompt,
                                usual::input,
                                usual::history,
                                usual::variables,
                                usual::loss_marks,
                                usual::skip_marks,
                                usual::labels,
                                usual::masks,
                                usual::preferences,
                                usual::media,
                                usual::template_settings,
                                usual::material,
                                usual::other_prompts,
                                usual::other_answers,
                                {"text"}});
  if (!options_.label_field.empty()) names.push_back(options_.label_field);
  for (const std::string& ignored : options_.ignored_fields)
    std::erase_if(names, [&](const std::string& name) { return is_same_name(name, ignored); });
  return names;
}

bool ExampleForms::has_form(const Value& record) const {
  Reading reading(*this, record);
  return reading.has_form() || reading.has_preference();
}

bool ExampleForms::is_text(const Value& record) const {
  return !has_form(record) && Reading(*this, record).has_text();
}

Conversation ExampleForms::read(const Value& record, const FieldNames& unread_columns,
                                FieldTally& tally) const {
  return Reading(*this, record).read(unread_columns, tally);
}

}  // namespace kiln
