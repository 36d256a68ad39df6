#include <gmock/gmock.h>

#include <numbers>
#include "core/check.h"
#include "train/task/grpo.h"

namespace kiln::test {
namespace {

double reward_of(const std::string& spec, const std::string& answer, const std::string& text,
                 int64_t tokens = 1) {
  const Problem problem{.answer = answer};
  const Reward reward(spec, 100);
  reward.check(problem);
  return reward.weight() *
         reward.of(std::vector<Attempt>{{problem, text, text, std::vector<int32_t>(tokens)}})[0]
             .value_or(NAN);
}

TEST(Rewards, CompareWhatAnAnswerComesTo) {
  struct Row {
    const char *spec, *answer;
    std::vector<const char*> right, wrong;
  };
  for (const auto& [spec, answer, right, wrong] : std::vector<Row>{
           {"exact", "At dawn.", {" At dawn.\n"}, {"at dawn.", ""}},
           {"number",
            "3 + 9 = 12\n#### 1,200",
            {"It is 1200.", "$1,200.00", "7, so \\boxed{1200} in 3 days", "1000-1200", "1.2E+03"},
            {"1200 or 7", "-1200", "12,00", "1.200", ""}},
           {"number",
            "-0.5",
            {"-1/2", "−0.5", "-5e-1", "x = -.5", "\\boxed{-\\frac{1}{2}}",
             "\\boxed{\\dfrac{-1}{2}}"},
            {"0.5", "-1/0"}},
           {"number", "5", {"1, 5", "Of 1,200: 5."}, {"1,5"}},
           {"json",
            R"({"a": [1, null], "b": "é"})",
            {R"({"b":"\u00e9","a":[1.0,null]})", "So:\n```json\n{\"a\":[1,null],\"b\":\"é\"}\n```"},
            {R"({"a": [1]})", "{"}},
           {"choice",
            "B",
            {"(B)", "I think it is B.", "A good pick: B", "\\boxed{B}, not C"},
            {"Bee", "B or C", ""}},
           {"choice", "A", {"A", "A is right", "Answer: A."}, {"A cat"}},
           {"regex:^a*b$", "", {"aab"}, {"aabc"}}}) {
    for (const char* text : right)
      EXPECT_EQ(reward_of(spec, answer, text), 1) << spec << ": " << text;
    for (const char* text : wrong)
      EXPECT_EQ(reward_of(spec, answer, text), 0) << spec << ": " << text;
  }
  EXPECT_EQ(reward_of("json", "[]", std::string(99999, '[') + std::string(99999, ']')), 0);
  EXPECT_EQ(reward_of("regex:a*-0.5", "", "a"), -0.5);
  for (const char* unclear : {"1000,5", "1 000.5", "1.000,50 €"})
    EXPECT_THROW(reward_of("number", unclear, ""), InputError) << unclear;
  EXPECT_EQ(reward_of("length:60", "", "", 60), 0);
  EXPECT_EQ(reward_of("length:60*2", "", "", 70), -0.5);
  for (const char* spec :
       {"exact:a", "length:100", "regex:(", "number*inf", "command:", "rank", "number"})
    EXPECT_THROW(reward_of(spec, "none", ""), InputError) << spec;
}

TEST(Rewards, GiveAdvantagesOfExactlyZeroWhereTheyAreEqualOrMissing) {
  const std::vector<std::optional<double>> rewards{0.1, 0.1, 0.1, 1, std::nullopt, 3};
  const double scaled = 1 / (std::numbers::sqrt2 + 1e-4);
  EXPECT_THAT(advantages_of(rewards, {.group = 3}),
              testing::ElementsAre(0, 0, 0, -scaled, 0, scaled));
  EXPECT_THAT(advantages_of(rewards, {.group = 3, .scale = RewardScale::kNone}),
              testing::ElementsAre(0, 0, 0, -1, 0, 1));
}

}  // namespace
}  // namespace kiln::test
