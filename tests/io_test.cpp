#include "data/paths.h"
#include "data/token_stream.h"
#include "formats/checkpoint.h"
#include "formats/llmc_model.h"
#include "formats/model_source.h"
#include "support.h"

namespace kiln::test {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;

class Files : public testing::Test {
 protected:
  static std::string shard(const std::vector<uint16_t>& ids, int32_t version = 1) {
    std::string bytes(LlmcHeader{{20240520, version, static_cast<int32_t>(ids.size())}}.bytes());
    for (const uint16_t id : ids) bytes += {static_cast<char>(id), static_cast<char>(id >> 8U)};
    return bytes;
  }

  static std::vector<int32_t> tokens_of(const std::vector<Path>& files) {
    const TokenStream stream(files, Tokenizer::bytes(), 1000);
    std::vector<int32_t> tokens(stream.size());
    stream.read(0, tokens);
    return tokens;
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
    expect_rejected([&] { std::ignore = ModelSource(path).weights(0); }, {path.string(), phrase});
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

TEST_F(Files, ModelsComeBackWhole) {
  const Weights weights = noisy_weights(kOdd);
  write_llmc_model(weights, DType::kF32, folder_ / "fp32.bin");
  write_llmc_model(weights, DType::kBF16, folder_ / "bf16.bin");
  write_model_folder(weights, Tokenizer::bytes(), checkpoint_path(folder_ / "run", 100));
  write_model_folder(fresh_weights(kOdd, 0), Tokenizer::bytes(),
                     checkpoint_path(folder_ / "run", 20));
  EXPECT_TRUE(same_bytes(ModelSource(folder_ / "fp32.bin").weights(0).flat, weights.flat));
  EXPECT_TRUE(same_bytes(ModelSource(folder_ / "bf16.bin").weights(0).flat,
                         with_dtype(with_dtype(weights.flat, DType::kBF16), DType::kF32)));
  const ModelSource run(folder_ / "run");
  EXPECT_EQ(run.config(), kOdd);
  EXPECT_TRUE(same_bytes(run.weights(0).flat, weights.flat));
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

}  // namespace
}  // namespace kiln::test
