#include <cmath>
#include <fstream>
#include <set>

#include "core/random.h"
#include "data/packing.h"
#include "fuzz/chat_template.h"
#include "support.h"

namespace kiln::test {
namespace {

using testing::ElementsAre;

/// Each example's ids are all its own index, and its second half is scored.
Examples examples_of_lengths(int count, int64_t seq, const std::function<double(int)>& length) {
  Examples examples;
  for (int i = 0; i < count; ++i) {
    const std::vector<int32_t> ids(std::min(static_cast<int64_t>(length(i)), seq) + 1, i);
    std::vector<uint8_t> scored(ids.size() / 2, 0);
    scored.resize(ids.size(), 1);
    examples.add(ids, scored, seq);
  }
  return examples;
}

std::vector<int64_t> order_of(const Packing& packing) {
  std::vector<int64_t> order;
  for (int64_t row = 0; row < packing.rows(); ++row)
    order.insert(order.end(), packing.examples_in(row).begin(), packing.examples_in(row).end());
  return order;
}

TEST(Packing, FillsRowsAndHasEachExampleOnceInEveryEpoch) {
  constexpr int kCount = 2000;
  constexpr int64_t kSeq = 1024;
  const Random random(0, Purpose::kLab);
  const std::vector<std::function<double(int)>> lengths{
      [&](int i) { return 30 * std::pow(40, (random.uniform(i) + random.uniform(~i)) / 2); },
      [&](int i) { return 40 + 30 * random.uniform(i); },
      [&](int i) { return 200 + 100 * random.uniform(i); }};
  for (const auto& length : lengths) {
    const Examples examples = examples_of_lengths(kCount, kSeq, length);
    const Packing packing(examples, kSeq, 1, 0);
    EXPECT_GE(packing.fullness(), 0.97);
    EXPECT_EQ(order_of(packing), order_of(Packing(examples, kSeq, 1, 0)));
    for (const Packing& other : {Packing(examples, kSeq, 1, 1), Packing(examples, kSeq, 2, 0)}) {
      const std::vector<int64_t> order = order_of(other);
      EXPECT_EQ(other.rows(), packing.rows());
      EXPECT_NE(order, order_of(packing));
      EXPECT_EQ(order.size(), kCount);
      EXPECT_EQ(std::set(order.begin(), order.end()).size(), kCount);
    }
  }
}

TEST(Packing, RestartsPositionsAndScoresNoPadding) {
  Examples examples;
  examples.add(std::vector{7, 8, 9}, std::vector<uint8_t>{0, 0, 1}, 7);
  examples.add(std::vector{1, 2, 3, 4}, std::vector<uint8_t>{0, 1, 0, 1}, 7);
  const Packing packing(examples, 7, 0, 0);
  std::vector<int32_t> tokens(7, -1);
  std::vector<int32_t> targets = tokens;
  std::vector<int32_t> positions = tokens;
  std::vector<uint8_t> scored(7, 9);
  EXPECT_EQ(packing.fill_row(0, tokens, targets, positions, scored), 3);
  EXPECT_THAT(tokens, ElementsAre(1, 2, 3, 7, 8, 0, 0));
  EXPECT_THAT(targets, ElementsAre(2, 3, 4, 8, 9, 0, 0));
  EXPECT_THAT(positions, ElementsAre(0, 1, 2, 0, 1, 0, 1));
  EXPECT_THAT(scored, ElementsAre(1, 0, 1, 0, 1, 0, 0));
  EXPECT_EQ(packing.fill_row(1, tokens, targets, positions, scored), 0);
  EXPECT_THAT(positions, ElementsAre(0, 1, 2, 3, 4, 5, 6));
}

TEST(Examples, SplitIntoWholeExamplesFromAllOver) {
  Examples all = examples_of_lengths(200, 64, [](int i) { return 2 + i % 9; });
  const auto [train, held_out] = all.split(20);
  ASSERT_EQ(held_out.size(), 20);
  ASSERT_EQ(train.size(), 180);
  std::set<int32_t> seen(train.ids.begin(), train.ids.end());
  seen.insert(held_out.ids.begin(), held_out.ids.end());
  EXPECT_EQ(seen.size(), 200);
  EXPECT_EQ(train.counts().scored + held_out.counts().scored, all.counts().scored);
  EXPECT_GT(held_out.ids.back() - held_out.ids.front(), 100);
  EXPECT_EQ(held_out.fingerprint(), all.split(20).held_out.fingerprint());
  const uint32_t before = all.fingerprint();
  all.scored.back() = 0;
  EXPECT_NE(all.fingerprint(), before);
}

TEST(Examples, OfOneRecordAreHeldOutTogether) {
  // Each chat gives two examples, and all chats open with the same one.
  Examples all;
  const std::vector<uint8_t> scored{0, 1};
  for (int32_t line = 1; line <= 50; ++line) {
    for (const int32_t id : {0, line}) all.add(std::vector{id, id}, scored, 8, {"a", 0, line});
  }
  const auto [train, held_out] = all.split_without_copies(10);
  EXPECT_EQ(train.records(), 40);
  EXPECT_EQ(train.size(), 80);
  EXPECT_EQ(held_out.records(), 10);
  const Examples validation = held_out.without(train);
  ASSERT_EQ(validation.size(), 10);
  for (int64_t i = 0; i < validation.size(); ++i)
    EXPECT_EQ(validation.ids_of(i)[0], validation.origins[i].line);
}

TEST(Examples, AreCutOrDroppedAndCounted) {
  // Of 4, 6 and 10 tokens, scored from the third, the fourth and the sixth on.
  const Examples all = examples_of_lengths(3, 64, [](int i) { return 1 + (2 << i); });
  Examples cut = all.split(0).held_out;
  for (int64_t i = 0; i < all.size(); ++i)
    cut.add(all.ids_of(i), all.scored_of(i), 3, all.origins[i]);
  const ExampleCounts counts = cut.counts();
  EXPECT_THAT((std::vector{counts.examples, counts.cut, counts.dropped, counts.tokens,
                           counts.scored, counts.longest}),
              ElementsAre(2, 1, 1, 8, 3, 3));
}

TEST(ChatTemplate, MeetsDamageToTheFuzzersSampleWithAnInputError) {
  const TempFolder folder;
  const Path file = folder / "template.jinja";
  std::ofstream(file) << kSampleTemplate;
  use_chat_template(file);
  int refused = 0;
  for (std::size_t at = 0; at < kSampleTemplate.size(); at += 29) {
    std::ofstream(file) << std::string(kSampleTemplate).erase(at, 2);
    try {
      use_chat_template(file);
    } catch (const InputError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
}

}  // namespace
}  // namespace kiln::test
