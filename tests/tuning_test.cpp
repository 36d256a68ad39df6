#include "cuda/runtime/tuning.h"

#include <cstdlib>

#include "cuda/runtime/cards.h"
#include "support.h"

namespace kiln::test {
namespace {

TEST(Cards, HaveAPeakSpeedOnlyIfTheyAreKnownExactly) {
  EXPECT_EQ(cuda::info_by_name("NVIDIA H100 80GB HBM3").peak_bf16_flops, 989e12);
  for (const char* name :
       {"NVIDIA H100 80GB HBM3 MIG 3g.40gb", "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA RTX A1000", "NVIDIA GH200 480GB"})
    EXPECT_FALSE(cuda::info_by_name(name).peak_bf16_flops) << name;
}

class TuningCache : public testing::Test {
 protected:
  void SetUp() override {
    const char* before = std::getenv("XDG_CACHE_HOME");
    before_ = before != nullptr ? before : "";
    setenv("XDG_CACHE_HOME", (folder_ / "cache").c_str(), 1);
  }
  void TearDown() override { setenv("XDG_CACHE_HOME", before_.c_str(), 1); }

  TempFolder folder_;
  std::string before_;
};

TEST_F(TuningCache, KeepsChoicesForTheSamePlatformOnly) {
  cuda::Tuning first("card 1", "");
  cuda::Tuning concurrent("card 1", "");
  first.use("a", 3);
  first.save();
  concurrent.use("b", 4);
  concurrent.save();
  EXPECT_EQ(cuda::Tuning("card 1", "").find("a"), 3);
  EXPECT_EQ(cuda::Tuning("card 1", "").find("b"), 4);
  EXPECT_EQ(cuda::Tuning("card 2", "").find("a"), std::nullopt);
}

TEST_F(TuningCache, ARunsFileComesBeforeTheCache) {
  cuda::Tuning cached("card 1", "");
  cached.use("a", 3);
  cached.save();
  EXPECT_EQ(cached.text(), "kiln-tuning 1 card 1\na 3\n");
  const Path file = folder_.write("tuning.txt", "kiln-tuning 1 card 1\na 5\n");
  EXPECT_EQ(cuda::Tuning("card 1", file).find("a"), 5);
  expect_rejected([&] { cuda::Tuning("card 2", file); }, {"tuning.txt", "card 2"});
}

}  // namespace
}  // namespace kiln::test
