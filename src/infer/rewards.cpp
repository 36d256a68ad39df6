#include "infer/rewards.h"
#include <algorithm>
#include "core/parse.h"
#include "infer/reward_program.h"
#include "system/json.h"
#include "system/progress_counter.h"
#include "tokenizer/jinja/builtins.h"
#include "tokenizer/regex.h"

namespace kiln {
namespace {

using Essence = std::optional<std::string>;

Essence last_match(const Regex& regex, std::string_view text) {
  Essence last;
  Regex::Matches matches(regex, text);
  while (const auto match = matches.next())
    last = text.substr(match->begin, match->end - match->begin);
  return last;
}

/// What the last \boxed{…} holds, or else the whole text.
std::string final_part(std::string_view text) {
  static const Regex boxed(R"(\\boxed(\{(?:[^{}]++|(?1))*\}))");
  const Essence box = last_match(boxed, text);
  return box ? box->substr(7, box->size() - 8) : std::string(text);
}

Essence exact_text(std::string_view text) { return std::string(jinja::stripped(text, true, true)); }

/// The last group of 1000,5 or of 1 000 would pass for the number.
bool ends_in_split_number(std::string_view text) {
  static const Regex split_number(
      R"([0-9](?:,(?![0-9]{3}(?![0-9]))|[ '\x{a0}\x{202f}](?=[0-9]{3}))[0-9.]+[^0-9]*$)");
  return split_number.occurs_in(final_part(text));
}

/// To 15 digits, so that 0.50, 1/2 and \frac{1}{2} agree. A minus after a digit is a range's.
Essence last_number(std::string_view text) {
  static const Regex number(
      R"((?<![0-9.])[-−]?(?:\\[dt]?frac\{-?[0-9]+\}\{[0-9]+\}|[0-9]+/[0-9]+|(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+|(?=\.[0-9]))(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)|(?<=[0-9]-)[0-9]+)");
  Essence found = last_match(number, final_part(text));
  if (!found || ends_in_split_number(text)) return std::nullopt;
  std::string& digits = *found;
  if (const std::size_t braces = digits.find("}{"); braces != std::string::npos)
    digits[braces] = '/';
  const std::size_t first_digit = digits.find_first_of(".0123456789");
  const bool is_negative =
      (std::ranges::count(digits.substr(0, first_digit), '-') + (digits.starts_with("−") ? 1 : 0)) %
          2 ==
      1;
  digits.erase(0, first_digit);
  std::erase_if(digits, [](char c) { return c == ',' || c == '{' || c == '}'; });
  const std::size_t slash = digits.find('/');
  double value = parse_exactly<double>(digits.substr(0, slash)).value_or(NAN);
  if (slash != std::string::npos)
    value /= parse_exactly<double>(digits.substr(slash + 1)).value_or(NAN);
  if (!std::isfinite(value)) return std::nullopt;
  return fmt::format("{:.15g}", is_negative && value != 0 ? -value : value);
}

Essence json_value(std::string_view text) {
  constexpr std::size_t kDeepest = 200;
  static const Regex fenced(R"((?s)```(?:json)?\s\K.*?(?=```))");
  bool is_too_deep = false;
  // The order of keys does not count, and 1.0 is 1.
  const auto normalise = [&](int depth, ParsedJson::parse_event_t, ParsedJson& value) {
    if (value.is_number_float() && std::abs(value.get<double>()) < 0x1p53 &&
        value == value.get<int64_t>())
      value = value.get<int64_t>();
    is_too_deep = is_too_deep || std::cmp_greater(depth, kDeepest);
    return !is_too_deep;
  };
  Regex::Matches fences(fenced, text);
  if (const auto first = fences.next()) text = text.substr(first->begin, first->end - first->begin);
  const ParsedJson json = ParsedJson::parse(text, normalise, false);
  return json.is_discarded() || is_too_deep ? std::nullopt : Essence(json.dump());
}

/// The last capital from A to J that stands alone. One before a word in lower case is an article or
/// a pronoun if it is A or I.
Essence chosen_letter(std::string_view text) {
  static const Regex letter(
      R"((?<![A-Za-z0-9'])(?:[B-HJ]|[AI](?! (?!is\b)[a-z]))(?![A-Za-z0-9']))");
  return last_match(letter, final_part(text));
}

/// The program starts when the first answer is scored.
auto program_reward(const std::string& command) {
  return [command,
          program = std::make_shared<std::optional<RewardProgram>>()](const Attempt& attempt) {
    if (!*program) program->emplace(command);
    return (*program)->ask(
        fmt::format(R"({{"prompt":{},"completion":{},"completion_ids":{},"record":{}}})",
                    to_line(attempt.problem.prompt), to_line(attempt.text), to_line(attempt.ids),
                    attempt.problem.record));
  };
}

/// Falls from 0 at the allowed length to -1 at the longest.
auto length_reward(int64_t allowed, int64_t max_tokens) {
  return [=](const Attempt& attempt) {
    return static_cast<double>(
               std::clamp(allowed - std::ssize(attempt.ids), allowed - max_tokens, int64_t{0})) /
           static_cast<double>(max_tokens - allowed);
  };
}

}  // namespace

Reward::Reward(const std::string& spec, int64_t max_tokens, const RewardFunctions* functions) {
  std::string_view rest = spec;
  if (const std::size_t star = rest.rfind('*'); star != std::string::npos) {
    if (const std::optional<double> weight = parse_exactly<double>(rest.substr(star + 1))) {
      if (!(std::abs(*weight) <= 1e6))
        reject("--reward {}: expected a weight from -1e6 to 1e6", spec);
      weight_ = *weight;
      rest = rest.substr(0, star);
    }
  }
  kind_ = rest.substr(0, rest.find(':'));
  const std::string argument(rest.substr(std::min(kind_.size() + 1, rest.size())));
  static const std::map<std::string, Essence (*)(std::string_view), std::less<>> comparisons{
      {"exact", exact_text},
      {"number", last_number},
      {"json", json_value},
      {"choice", chosen_letter}};
  if (const auto found = comparisons.find(rest); found != comparisons.end()) {
    essence_ = found->second;
    score_ = [essence = essence_](const Attempt& attempt) {
      return essence(attempt.content) == essence(attempt.problem.answer.value_or("")) ? 1 : 0;
    };
  } else if (kind_ == "regex" && !argument.empty()) {
    score_ = [regex = Regex(argument, "--reward")](const Attempt& attempt) {
      return static_cast<double>(regex.occurs_in(attempt.text));
    };
  } else if (kind_ == "length") {
    const int64_t allowed = parse_exactly<int64_t>(argument).value_or(-1);
    if (allowed < 0 || allowed >= max_tokens)
      reject("--reward {}: expected a number of tokens below --max-tokens, {}", spec, max_tokens);
    score_ = length_reward(allowed, max_tokens);
  } else if (kind_ == "command" && !argument.empty()) {
    score_ = program_reward(argument);
  } else if (kind_ == "function") {
    if (functions == nullptr || !functions->by_name.contains(argument))
      reject("the reward {} is a function of the program that began the run; give it again there",
             argument);
    kind_ = argument;
    score_all_ = functions->by_name.at(argument);
  } else {
    reject(
        "--reward {}: expected exact, number, json, choice, regex:PATTERN, length:N or "
        "command:PROGRAM, each with *WEIGHT if you like",
        spec);
  }
}

Scores Reward::of(std::span<const Attempt> attempts) const {
  if (score_ || attempts.empty()) {
    Scores scores;
    for (const Attempt& attempt : attempts) {
      scores.push_back(score_(attempt));
      note_progress();
    }
    return scores;
  }
  Scores scores = score_all_(attempts);
  if (scores.size() != attempts.size())
    reject("the reward {} gave {} scores for {} answers", kind_, scores.size(), attempts.size());
  for (const std::optional<double>& score : scores) {
    if (score && !std::isfinite(*score)) reject("the reward {} gave {}", kind_, *score);
  }
  return scores;
}

std::map<std::string, bool> compare_fields(std::string_view expected, std::string_view text) {
  const ParsedJson wanted = ParsedJson::parse(json_value(expected).value_or("null"));
  const ParsedJson given = ParsedJson::parse(json_value(text).value_or("null"));
  std::map<std::string, bool> fields;
  if (!wanted.is_object()) return fields;
  for (const auto& [name, value] : wanted.items())
    fields[name] = given.contains(name) && given[name] == value;
  if (!given.is_object()) return fields;
  for (const auto& field : given.items()) fields.try_emplace(field.key(), false);
  return fields;
}

void Reward::check(const Problem& problem) const {
  if (essence_ == nullptr) return;
  if (!problem.answer)
    reject(
        R"(it has no "answer" for --reward {} to compare with; --completion-field names another field)",
        kind_);
  if (kind_ == "number" && ends_in_split_number(*problem.answer))
    reject(
        "--reward number cannot tell which number its answer {} is; write it as 1000.5 or 1,000.5",
        excerpt(ParsedJson(*problem.answer)));
  if (!essence_(*problem.answer))
    reject("--reward {} finds none in its answer, {}", kind_, excerpt(ParsedJson(*problem.answer)));
}

}  // namespace kiln
