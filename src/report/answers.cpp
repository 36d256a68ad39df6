#include "report/answers.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "report/document.h"
#include "report/html.h"
#include "system/utf8.h"

namespace kiln::report {
namespace {

Json number_or_null(const std::optional<double>& value) { return value ? Json(*value) : Json(); }

std::string reward_text(const ScoredAnswer& answer) {
  return answer.reward ? fmt::format("{:.4g}", *answer.reward) : "none";
}

std::vector<std::string> wrong_fields(const ScoredAnswer& answer) {
  std::vector<std::string> names;
  for (const auto& [name, is_right] : answer.fields) {
    if (!is_right) names.push_back(name);
  }
  return names;
}

int64_t cut_answers(const Scorecard& card) {
  return std::ranges::count_if(card.answers, &ScoredAnswer::is_cut);
}

struct Comparison {
  explicit Comparison(const std::vector<double>& gaps)
      : gap(interval_of_mean(gaps)),
        better(std::ranges::count_if(gaps, [](double each) { return each > 0; })),
        worse(std::ranges::count_if(gaps, [](double each) { return each < 0; })) {}

  Interval gap;
  int64_t better, worse;
};

std::string interval_text(const Interval& interval) {
  return fmt::format("{:.4f} (95% interval {:.4f} to {:.4f})", interval.mean, interval.low,
                     interval.high);
}

std::string card_text(const Scorecard& card) {
  constexpr int64_t kMostFields = 20;
  const std::vector<double> rewards = card.rewards();
  std::string text = fmt::format("{}: reward {}, ", card.model, interval_text(card.reward()));
  text += card.is_binary()
              ? fmt::format("{} of {} right", std::ranges::count(rewards, 1), rewards.size())
              : fmt::format("over {} examples", rewards.size());
  if (const int64_t cut = cut_answers(card); cut > 0)
    text += fmt::format("; {} answer(s) were cut off at --max-tokens", cut);
  std::multimap<int64_t, std::string, std::greater<>> by_faults;
  for (const auto& [name, counts] : card.fields()) {
    by_faults.emplace(counts.second - counts.first,
                      fmt::format("\n  field {}: {} of {} right", excerpt(ParsedJson(name)),
                                  counts.first, counts.second));
  }
  for (int64_t shown = 0; const auto& [faults, line] : by_faults) {
    if (shown++ < kMostFields) text += line;
  }
  return text + "\n";
}

std::string summary_text(std::span<const Scorecard> cards) {
  std::string text = card_text(cards[0]);
  if (cards.size() == 1) return text;
  const Comparison both(differences(cards[0], cards[1]));
  return text + card_text(cards[1]) +
         fmt::format("{} is better on {} and worse on {}, by {} on average\n", cards[0].model,
                     both.better, both.worse, interval_text(both.gap));
}

Json card_json(const Scorecard& card) {
  const Interval reward = card.reward();
  Json json{{"model", card.model},
            {"reward", reward.mean},
            {"interval", {reward.low, reward.high}},
            {"examples", card.rewards().size()},
            {"truncated", cut_answers(card)}};
  if (card.is_binary()) json["correct"] = std::ranges::count(card.rewards(), 1);
  for (const auto& [name, counts] : card.fields())
    json["fields"][name] = {{"correct", counts.first}, {"examples", counts.second}};
  return json;
}

Json answer_json(const ScoredAnswer& answer) {
  Json json{{"text", answer.text},
            {"reward", number_or_null(answer.reward)},
            {"finish_reason", answer.is_cut ? "length" : "stop"}};
  for (const std::optional<double>& part : answer.parts)
    json["rewards"].push_back(number_or_null(part));
  if (!answer.fields.empty()) json["wrong_fields"] = wrong_fields(answer);
  return json;
}

std::string box(const std::string& label, const std::string& text) {
  return fmt::format("<pre><small>{}</small>\n{}</pre>", html_text(label), html_text(text));
}

std::string problem_html(const Examples& problems, std::span<const Scorecard> cards,
                         std::size_t i) {
  const Problem& problem = problems.problems[i];
  std::string sides = problem.answer ? box("Expected", *problem.answer) : "";
  for (const Scorecard& card : cards) {
    const ScoredAnswer& answer = card.answers[i];
    std::string label = fmt::format("{}: reward {}{}", card.model, reward_text(answer),
                                    answer.is_cut ? ", cut off" : "");
    if (const std::vector<std::string> wrong = wrong_fields(answer); !wrong.empty())
      label += fmt::format(", wrong in {}", fmt::join(wrong, ", "));
    sides += box(label, answer.text);
  }
  return fmt::format("<h3>{}</h3>{}<div class=\"sides\">{}</div>\n",
                     html_text(problems.origins[i].place()), box("Prompt", problem.prompt), sides);
}

}  // namespace

std::vector<std::size_t> notable_problems(std::span<const Scorecard> cards) {
  const double best = cards[0].is_binary() ? 1 : std::ranges::max(cards[0].rewards());
  const auto gap = [&](std::size_t i) {
    const std::optional<double> bar = cards.size() == 1 ? best : cards[1].answers[i].reward;
    const std::optional<double>& own = cards[0].answers[i].reward;
    return own && bar ? *own - *bar : 0;
  };
  std::vector<std::size_t> order(cards[0].answers.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](std::size_t i) { return gap(i) == 0; });
  std::ranges::stable_sort(order, {}, gap);
  return order;
}

std::string scores_text(const Examples& problems, std::span<const Scorecard> cards) {
  constexpr std::size_t kMostShown = 5;
  const auto quoted = [](const std::string& text) {
    return excerpt(ParsedJson(repaired_utf8(text)));
  };
  std::string text = summary_text(cards);
  const std::vector<std::size_t> notable = notable_problems(cards);
  for (const std::size_t i : std::span(notable).first(std::min(notable.size(), kMostShown))) {
    const Problem& problem = problems.problems[i];
    text += fmt::format("\n{}: {}\n", problems.origins[i].place(), quoted(problem.prompt));
    if (problem.answer) text += fmt::format("  expected: {}\n", quoted(*problem.answer));
    for (const Scorecard& card : cards)
      text += fmt::format("  {}, reward {}: {}\n", card.model, reward_text(card.answers[i]),
                          quoted(card.answers[i].text));
  }
  if (notable.size() > kMostShown)
    text += fmt::format("\n{} more are like these; --out and --page show all\n",
                        notable.size() - kMostShown);
  return text;
}

Json scores_json(std::span<const Scorecard> cards) {
  Json json = card_json(cards[0]);
  if (cards.size() == 1) return json;
  const Comparison both(differences(cards[0], cards[1]));
  json["against"] = card_json(cards[1]);
  json["difference"] = {{"mean", both.gap.mean},
                        {"interval", {both.gap.low, both.gap.high}},
                        {"better", both.better},
                        {"worse", both.worse}};
  return json;
}

std::string answer_line(const Examples& problems, std::span<const Scorecard> cards,
                        std::size_t problem) {
  const Problem& asked = problems.problems[problem];
  Json json{{"place", problems.origins[problem].place()},
            {"prompt", asked.prompt},
            {"expected", asked.answer ? Json(*asked.answer) : Json()}};
  json.update(answer_json(cards[0].answers[problem]));
  if (cards.size() > 1) json["against"] = answer_json(cards[1].answers[problem]);
  // The record stays the text that it is, since parsing would round its long numbers.
  std::string line = to_line(json);
  return line.insert(line.size() - 1, R"(,"record":)" + asked.record);
}

std::string answers_page(const Examples& problems, std::span<const Scorecard> cards) {
  constexpr std::size_t kMostShown = 1000;
  const std::vector<std::size_t> notable = notable_problems(cards);
  std::string body = fmt::format(
      "<pre>\n{}</pre>\n<h2>{}: {}{}</h2>\n", html_text(summary_text(cards)),
      cards.size() > 1 ? "Where the rewards differ" : "Where the reward falls short",
      notable.size(),
      notable.size() > kMostShown ? fmt::format(", of which the first {} follow", kMostShown) : "");
  for (const std::size_t i : std::span(notable).first(std::min(notable.size(), kMostShown)))
    body += problem_html(problems, cards, i);
  return document(
      html_text(cards[0].model + (cards.size() > 1 ? " against " + cards[1].model : "")), body);
}

}  // namespace kiln::report
