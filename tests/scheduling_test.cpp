// Which sequences a step of the batch generator serves, and which pages of the cache they hold.

#include "infer/batch_generator.h"
#include "settings/compute_settings.h"
#include "support.h"

namespace kiln::test {
namespace {

TEST(PagePool, GrowsAllOrNothingAndFreesASharedPageWithItsLastUser) {
  PagePool pool(5);
  PagePool::Pages first;
  PagePool::Pages second;
  ASSERT_TRUE(pool.grow(first, 3));
  EXPECT_THAT(first, testing::ElementsAre(0, 1, 2));
  EXPECT_FALSE(pool.grow(second, 3));
  EXPECT_THAT(second, testing::IsEmpty());
  ASSERT_TRUE(pool.grow(second, 2));
  EXPECT_EQ(pool.pages_in_use(), 5);

  pool.share(first, 1, second);
  EXPECT_THAT(second, testing::ElementsAre(0, 4));
  EXPECT_EQ(pool.pages_in_use(), 4);
  pool.release(first);
  EXPECT_EQ(pool.pages_in_use(), 2);
  ASSERT_TRUE(pool.grow(first, 3));
  EXPECT_THAT(first, testing::UnorderedElementsAre(1, 2, 3));
  pool.release(second);
  pool.release(first);
  EXPECT_EQ(pool.pages_in_use(), 0);
}

std::vector<int32_t> pages_of(std::initializer_list<int32_t> values) {
  std::vector<int32_t> tokens;
  for (const int32_t value : values) tokens.insert(tokens.end(), kPageTokens, value);
  return tokens;
}

/// Has a sequence come, fill its pages and leave. Returns its pages, and how many it found full.
std::pair<PagePool::Pages, int64_t> visit(PagePool& pool, std::initializer_list<int32_t> values) {
  const std::vector<int32_t> tokens = pages_of(values);
  PagePool::Pages pages;
  PagePool::Prefix prefix = pool.recall(tokens, pages);
  const int64_t found = prefix.pages;
  EXPECT_TRUE(pool.grow(pages, std::ssize(values)));
  pool.remember(tokens, pages, prefix);
  std::pair result{pages, found};
  pool.release(pages);
  return result;
}

TEST(PagePool, RecallsAPageOnlyAfterTheSamePagesAndForgetsTheLeastRecentFirst) {
  PagePool pool(6);
  EXPECT_EQ(visit(pool, {1, 2, 3}).second, 0);
  EXPECT_EQ(visit(pool, {4, 2}).second, 0);
  EXPECT_EQ(visit(pool, {1, 2, 5}).second, 2);
  EXPECT_EQ(pool.pages_in_use(), 0);
  EXPECT_EQ(visit(pool, {6, 7}).second, 0);  // It takes the 3, and the 2 after the 4.
  EXPECT_EQ(visit(pool, {1, 2, 5}).second, 3);
  EXPECT_EQ(visit(pool, {4, 2}).second, 1);
  EXPECT_EQ(visit(pool, {1, 2, 3}).second, 2);
}

TEST(PagePool, InOrderForgetsAllThatFollowsAPageThatItReuses) {
  PagePool pool(4, true);
  const auto expect = [&](std::initializer_list<int32_t> values, int64_t found) {
    PagePool::Pages in_order{0, 1, 2, 3};
    in_order.resize(values.size());
    EXPECT_EQ(visit(pool, values), std::pair(in_order, found));
  };
  expect({1, 2, 3}, 0);
  expect({1, 4}, 1);
  expect({1, 4, 3}, 2);
  expect({1, 2, 3, 5}, 1);
  expect({6}, 0);
  expect({1, 2}, 0);
}

/// A generator on the CPU, where a step reads 128 tokens beside one for each sequence. A page of
/// this model takes 16 KiB, so a MiB of cache holds 2048 tokens.
class Scheduling : public testing::Test {
 protected:
  static constexpr int64_t kVocab = 64;

  static BatchGenerator generator_with(const BatchLimits& limits) {
    const ModelSource model("arch=llama,layers=1,heads=2,channels=64,context=2048,mlp=32,vocab=64");
    return {ComputeSettings{DeviceChoice::kCpu}.open_for_generation(), model, kVocab, limits};
  }

  /// Adds a greedy request. Prompts of one `topic` begin alike, and others differ from the start.
  static std::shared_ptr<Completion> add(BatchGenerator& generator, int32_t topic, int64_t length,
                                         int64_t max_tokens = 1) {
    CompletionRequest request{.max_tokens = max_tokens, .sampler = {.sampling = {0}}};
    for (int64_t i = 0; i < length; ++i)
      request.prompt.push_back(static_cast<int32_t>((topic + i * i) % kVocab));
    auto completion = std::make_shared<Completion>(request);
    generator.add(completion);
    return completion;
  }

  static int64_t steps_until_ended(BatchGenerator& generator, const Completion& completion) {
    int64_t steps = 0;
    for (; !completion.has_ended(); ++steps) generator.step();
    return steps;
  }
};

TEST_F(Scheduling, PromptsThatBeginAlikeHoldTheirCommonPagesOnce) {
  for (const bool shares : {true, false}) {
    BatchGenerator generator = generator_with({.sequences = 4, .shares_prefixes = shares});
    for (const int64_t length : {100, 100, 70}) add(generator, 0, length);
    add(generator, 1, 100);
    generator.read_prompts();
    // The second shares three of its four pages, and the third two of its three.
    EXPECT_EQ(generator.pages_in_use(), shares ? 4 + 1 + 1 + 4 : 4 + 4 + 3 + 4);
    generator.clear();
    EXPECT_EQ(generator.pages_in_use(), 0);
  }
}

TEST_F(Scheduling, AnEarlierPrefixIsNotReadAgain) {
  for (const int64_t sequences : {1, 4}) {
    BatchGenerator generator = generator_with({.sequences = sequences, .prefix_cache = true});
    EXPECT_GT(steps_until_ended(generator, *add(generator, 0, 1500)), 10);
    const auto again = add(generator, 0, 1400);
    EXPECT_EQ(steps_until_ended(generator, *again), 1);
    EXPECT_EQ(again->take().cached_tokens, 1376);
  }
}

TEST_F(Scheduling, AShortCachedPrefixDoesNotKeepNeighboursFromSharingALongOne) {
  BatchGenerator generator = generator_with({.sequences = 4, .prefix_cache = true});
  steps_until_ended(generator, *add(generator, 0, 40));
  for (int i = 0; i < 3; ++i) add(generator, 0, 20 * kPageTokens + 1);
  generator.read_prompts();
  EXPECT_EQ(generator.pages_in_use(), 20 + 3);
}

TEST_F(Scheduling, ALonePromptIsReadInWholeSteps) {
  BatchGenerator generator = generator_with({.sequences = 4});
  EXPECT_EQ(steps_until_ended(generator, *add(generator, 0, 1 + 5 * 132)), 5);
}

TEST_F(Scheduling, AShortPromptOvertakesLongOnes) {
  // Topic 0 shares a page with the long prompts, of which the second awaits all of the first.
  for (const int32_t topic : {1, 0}) {
    BatchGenerator generator = generator_with({.sequences = 4});
    const auto first = add(generator, 0, 1500);
    add(generator, 0, 1500);
    generator.step();
    EXPECT_EQ(steps_until_ended(generator, *add(generator, topic, 40)), 1);
    EXPECT_FALSE(first->has_ended());
  }
}

TEST_F(Scheduling, AShortPromptOvertakesOneThatWaitsForPages) {
  BatchGenerator generator = generator_with({.sequences = 4, .cache_mib = 1});
  const auto first = add(generator, 0, 1200);
  const auto waiting = add(generator, 1, 1200);
  generator.step();
  EXPECT_EQ(steps_until_ended(generator, *add(generator, 2, 40)), 1);
  EXPECT_FALSE(first->has_ended());
  EXPECT_GT(steps_until_ended(generator, *waiting), 1200 / 132);
}

TEST_F(Scheduling, AStreamOfShortPromptsDoesNotStarveALongOne) {
  BatchGenerator generator = generator_with({.sequences = 4});
  const auto long_one = add(generator, 0, 660);
  int32_t topic = 0;
  // It gets half of each step's 132 rows, less what sequences that are generating take.
  for (int step = 0; step < 660 / 64 + 1; ++step) {
    while (generator.size() < 8) add(generator, ++topic, 60);
    generator.step();
  }
  EXPECT_TRUE(long_one->has_ended());
}

}  // namespace
}  // namespace kiln::test
