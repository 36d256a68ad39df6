#include <fstream>
#include <numeric>
#include <set>

#include "data/holdout.h"
#include "data/loader.h"
#include "data/paths.h"
#include "formats/checkpoint.h"
#include "formats/llmc_model.h"
#include "formats/model_source.h"
#include "support.h"
#include "system/pci.h"

namespace kiln::test {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;

std::vector<int32_t> ids_of(const TokenStream& stream) {
  std::vector<int32_t> ids(stream.size());
  stream.read(0, ids);
  return ids;
}

class Files : public testing::Test {
 protected:
  static std::string shard(const std::vector<uint16_t>& ids, int32_t version = 1) {
    std::string bytes(LlmcHeader{{20240520, version, static_cast<int32_t>(ids.size())}}.bytes());
    for (const uint16_t id : ids) bytes += {static_cast<char>(id), static_cast<char>(id >> 8U)};
    return bytes;
  }

  static std::vector<int32_t> tokens_of(const std::vector<Path>& files) {
    return ids_of(TokenStream(files, Tokenizer::bytes(), 1000));
  }
  [[nodiscard]] std::vector<int32_t> tokens_of(const std::string& name,
                                               const std::string& bytes) const {
    return tokens_of({folder_.write(name, bytes)});
  }

  void expect_bad_data(const std::string& name, const std::string& bytes,
                       const std::string& phrase) const {
    expect_rejected([&] { std::ignore = tokens_of(name, bytes); }, {name, phrase});
  }
  static void expect_bad_model(const Path& path, const std::string& phrase) {
    expect_rejected([&] { flattened(ModelSource(path).weights(0)); }, {path.string(), phrase});
  }

  TempFolder folder_;
};

TEST_F(Files, ShardsAndTextJoinIntoOneStream) {
  const std::vector<Path> files{folder_.write("a.bin", shard({7, 999})),
                                folder_.write("b.txt", "hi"), folder_.write("empty.txt", ""),
                                folder_.write("c.md", "\xc3\xa9")};
  EXPECT_THAT(tokens_of(files), ElementsAre(7, 999, 256, 'h', 'i', 256, 0xc3, 0xa9));
  std::vector<int32_t> part(3);
  TokenStream(files, Tokenizer::bytes(), 1000).slice(1, 5).read(2, part);
  EXPECT_THAT(part, ElementsAre('h', 'i', 256));
}

TEST_F(Files, TextAsPeopleSaveItGivesTheCleanTokens) {
  const std::vector<int32_t> clean = tokens_of("clean.txt", "\xc3\xa9\nb");
  EXPECT_EQ(tokens_of("mark.txt", "\xef\xbb\xbf\xc3\xa9\nb"), clean);
  EXPECT_EQ(tokens_of("crlf.txt", "\xc3\xa9\r\nb"), clean);
  EXPECT_EQ(tokens_of("little.txt", "\xff\xfe\xe9\0\r\0\n\0b\0"s), clean);
  EXPECT_EQ(tokens_of("big.txt", "\xfe\xff\0\xe9\0\n\0b"s), clean);
}

TEST_F(Files, BadDataIsNamed) {
  expect_bad_data("latin1.txt", "one\ntw\xe9 three", "line 2");
  expect_bad_data("binary.txt", "a\0b"s, "UTF-8");
  expect_bad_data("cut16.txt", "\xff\xfe\x61\0b"s, "UTF-16");
  expect_bad_data("page.bin", "<!DOCTYPE html>", "<!DOCTYPE html>");
  expect_bad_data("empty.bin", "", "it is empty");
  expect_bad_data("header.bin", shard({1}).substr(0, 100), "cut short");
  expect_bad_data("cut.bin", shard({1, 2, 3}).substr(0, 1027), "expected 1030");
  expect_bad_data("version.bin", shard({1}, 9), "version 9");
  expect_bad_data("id.bin", shard({1, 1000}), "token 1 has the id 1000");
}

TEST_F(Files, PathsExpandInSortedOrderWithoutHiddenFiles) {
  for (const char* name :
       {"d/b.txt", "d/a.txt", "d/sub/c.md", "d/.git/x", "d/.hidden", "[x].txt"}) {
    std::ignore = folder_.write(name, "x");
  }
  EXPECT_THAT(expand_paths({folder_ / "d"}, ""),
              ElementsAre(folder_ / "d/a.txt", folder_ / "d/b.txt", folder_ / "d/sub/c.md"));
  EXPECT_THAT(expand_paths({folder_ / "d/*.txt", folder_ / "[x].txt"}, ""),
              ElementsAre(folder_ / "d/a.txt", folder_ / "d/b.txt", folder_ / "[x].txt"));
  expect_rejected([&] { std::ignore = expand_paths({"no/such*"}, "--data"); }, {"--data no/such*"});
}

TEST_F(Files, AShardMayBeTouchedOrReplacedButNotOverwritten) {
  const auto read_after = [&](const std::function<void(const Path&)>& change) {
    const Path path = folder_.write("a.bin", shard({1, 2, 3}));
    const TokenStream stream({path}, Tokenizer::bytes(), 1000);
    change(path);
    std::filesystem::last_write_time(path, {});
    std::vector<int32_t> tokens(3);
    stream.read(0, tokens);
    return tokens;
  };
  EXPECT_THAT(read_after([](const Path&) {}), ElementsAre(1, 2, 3));
  EXPECT_THAT(read_after([](const Path& path) { write_file(path, shard({4})); }),
              ElementsAre(1, 2, 3));
  for (const std::string& bytes : {shard({4, 5, 6}), ""s}) {
    expect_rejected([&] { read_after([&](const Path& path) { std::ofstream(path) << bytes; }); },
                    {"a.bin was overwritten"});
  }
}

/// The ids from `first` on, so that each token tells where it came from.
TokenStream counting_from(int32_t first, int64_t size) {
  const Tensor ids = host_tensor({size}, DType::kI32);
  std::iota(ids.as<int32_t>(), ids.as<int32_t>() + size, first);
  return {ids, 10000};
}

TEST(Mixture, KeepsEachStreamAtItsShareAndGoesThroughItsEpochs) {
  constexpr int64_t kSeq = 4;
  constexpr std::array kShares{0.5, 0.0, 0.2, 0.3};
  constexpr std::array kWindows{7, 9, 11, 5};
  std::vector<WeightedStream> streams(kShares.size());
  for (int i = 0; i < std::ssize(streams); ++i)
    streams[i] = {counting_from(1000 * i, kWindows.at(i) * kSeq + 1), 30 * kShares.at(i)};
  Loader loader(streams, 1, kSeq, 0);
  std::array<std::vector<int32_t>, kShares.size()> starts;
  for (int step = 0; step < 200; ++step) {
    const int32_t start = *loader.rows(step).as<int32_t>();
    starts.at(start / 1000).push_back(start);
    // Each of the two roundings down, for the first stream and the second, is off by less than 1.
    for (std::size_t i = 0; i < kShares.size(); ++i)
      ASSERT_NEAR(starts.at(i).size(), kShares.at(i) * (step + 1), 2) << "step " << step;
  }
  EXPECT_TRUE(starts[1].empty());
  for (const int i : {0, 2, 3}) {
    const auto second_epoch = starts.at(i).begin() + kWindows.at(i);
    EXPECT_EQ(std::set(starts.at(i).begin(), second_epoch).size(), kWindows.at(i));
    EXPECT_TRUE(std::is_permutation(starts.at(i).begin(), second_epoch, second_epoch));
    EXPECT_FALSE(std::equal(starts.at(i).begin(), second_epoch, second_epoch));
  }
}

TEST(Holdout, TakesTheEndOfEachPartAndTrainsOnAllTheRest) {
  const TokenStream files = TokenStream::join(
      {counting_from(0, 4), counting_from(10, 4), counting_from(20, 2), counting_from(30, 2)});
  const Holdout split = hold_out(parts_of(files, 3), 6);
  EXPECT_THAT(ids_of(split.train), ElementsAre(0, 1, 10, 11, 20, 21));
  EXPECT_THAT(ids_of(openings_of(split.held_out, 99)), ElementsAre(2, 3, 12, 13, 30, 31));
  EXPECT_THAT(ids_of(openings_of(split.held_out, 3)), ElementsAre(2, 12, 30));
}

TEST_F(Files, ModelsComeBackWhole) {
  const HostWeights weights = noisy_weights(kOdd);
  write_llmc_model(weights, DType::kF32, folder_ / "fp32.bin");
  write_llmc_model(weights, DType::kBF16, folder_ / "bf16.bin");
  write_model_folder(weights, Tokenizer::bytes(), checkpoint_path(folder_ / "run", 100));
  write_model_folder(fresh_weights(kOdd, 0), Tokenizer::bytes(),
                     checkpoint_path(folder_ / "run", 20));
  EXPECT_TRUE(
      same_bytes(flattened(ModelSource(folder_ / "fp32.bin").weights(0)), flattened(weights)));
  EXPECT_TRUE(same_bytes(flattened(ModelSource(folder_ / "bf16.bin").weights(0)),
                         with_dtype(with_dtype(flattened(weights), DType::kBF16), DType::kF32)));
  const ModelSource run(folder_ / "run");
  EXPECT_EQ(run.config(), kOdd);
  EXPECT_TRUE(same_bytes(flattened(run.weights(0)), flattened(weights)));
  EXPECT_TRUE(run.tokenizer().value_or(Tokenizer()).is_bytes());
}

TEST_F(Files, BadModelsAreNamed) {
  write_llmc_model(noisy_weights(kOdd), DType::kF32, folder_ / "good.bin");
  const std::string good(MappedFile(folder_ / "good.bin").text());
  const auto with_word = [&](std::size_t index, int32_t value) {
    std::string bytes = good;
    std::memcpy(&bytes[4 * index], &value, 4);
    return folder_.write("changed.bin", bytes);
  };
  expect_bad_model(folder_.write("cut.bin", good.substr(0, 9000)), std::to_string(good.size()));
  expect_bad_model(with_word(1, 4), "version 4");
  expect_bad_model(with_word(4, INT32_MAX), "layers is 2147483647");
  expect_bad_model(with_word(7, -1), "padded vocabulary");

  const Path hf = folder_ / "hf";
  write_model_folder(noisy_weights(kOdd), Tokenizer(331), hf);
  std::string config(MappedFile(hf / "config.json").text());
  std::filesystem::resize_file(hf / "model.safetensors",
                               std::filesystem::file_size(hf / "model.safetensors") - 1);
  expect_bad_model(hf, "cut short");
  write_file(hf / "config.json", config.replace(config.find("gelu_new"), 8, "relu"));
  expect_bad_model(hf, "activation_function");
  write_file(hf / "config.json", "{\"n_layer\": ");
  expect_bad_model(hf, "parse error");
}

TEST_F(Files, LlmcsTokenizerSpellsIdsAndStaysWithTheModel) {
  const std::string bytes =
      std::string(LlmcHeader{{20240328, 2, 3, 2}}.bytes()) + "\x02he\x03llo\x01!";
  write_model_folder(noisy_weights(kOdd), Tokenizer::read(folder_.write("t.bin", bytes)),
                     folder_ / "hf");
  const Tokenizer saved = Tokenizer::saved_in(folder_ / "hf").value_or(Tokenizer());
  EXPECT_EQ(saved.decode(std::vector{0, 1, 2}), "hello!");
  EXPECT_EQ(saved.end_of_text(), 2);
  expect_rejected([&] { Tokenizer::read(folder_.write("cut.bin", bytes.substr(0, 1029))); },
                  {"expected 3 tokens, found 1"});
}

TEST(Pci, OnlyNvidiasGraphicsCardsCount) {
  const TempFolder devices;
  const auto add = [&](const std::string& name, const char* vendor, const char* kind) {
    make_folder(devices / name);
    std::ignore = devices.write(name + "/vendor", vendor);
    std::ignore = devices.write(name + "/class", kind);
    return has_nvidia_card(devices / "");
  };
  EXPECT_FALSE(has_nvidia_card(devices / "missing"));
  EXPECT_FALSE(add("intel", "0x8086\n", "0x030000\n"));
  EXPECT_FALSE(add("sound", "0x10de\n", "0x040300\n"));
  EXPECT_TRUE(add("h100", "0x10de\n", "0x030200\n"));
}

}  // namespace
}  // namespace kiln::test
