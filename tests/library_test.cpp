// The public interface for models.

#include <csignal>

#include "kiln/trainer.h"
#include "support.h"
#include "tokenizer/tokenizer.h"

namespace kiln::test {
namespace {

class Library : public testing::Test {
 protected:
  [[nodiscard]] lm::TrainSettings settings(const std::string& out) const {
    return {.model = "arch=llama,layers=1,heads=2,channels=16,context=64,mlp=32",
            .data = {chats_},
            .out = folder_ / out,
            .steps = 6,
            .val_every = 2,
            .device = lm::DeviceChoice::kCpu,
            .flags = {{"--sample-tokens", {"0"}}}};
  }

  static std::string weights_in(const lm::TrainResult& result) {
    return std::string(MappedFile(Path(result.model) / "model.safetensors").text());
  }

 private:
  TempFolder folder_;
  std::string chats_ = folder_.write(
      "chats.jsonl",
      R"({"messages": [)"
      R"({"role": "user", "content": "Glaze?"}, {"role": "assistant", "content": "Blå."}]})");
};

bool has_default_signal_handlers() {
  return std::ranges::all_of(std::array{SIGINT, SIGTERM}, [](int number) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    return action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN;
  });
}

TEST_F(Library, ARunThatItsCallbackStopsResumesToTheSameBits) {
  std::vector<int64_t> steps;
  std::vector<int64_t> validated;
  lm::Trainer trainer(settings("whole"));
  EXPECT_EQ(trainer.steps(), 6);
  const lm::TrainResult whole = trainer.train([&](const lm::TrainStep& step) {
    steps.push_back(step.step);
    if (step.val_loss) validated.push_back(step.step);
    return step.step < 6;  // At the last step, there is nothing left to stop.
  });
  EXPECT_EQ(steps, (std::vector<int64_t>{1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(validated, (std::vector<int64_t>{2, 4, 6}));
  EXPECT_FALSE(whole.stopped);
  EXPECT_THROW(trainer.train(), Error);

  const lm::TrainResult first =
      lm::Trainer(settings("parts")).train([](const lm::TrainStep& step) { return step.step < 2; });
  EXPECT_TRUE(first.stopped);
  EXPECT_EQ(first.steps, 2);
  const lm::TrainSettings again{.out = settings("parts").out, .resume = true};
  const auto throw_at_once = [](const lm::TrainStep&) -> bool { throw std::out_of_range("mine"); };
  EXPECT_THROW(lm::Trainer(again).train(throw_at_once), std::out_of_range);
  steps.clear();
  const lm::TrainResult last = lm::Trainer(again).train([&](const lm::TrainStep& step) {
    steps.push_back(step.step);
    return true;
  });
  EXPECT_EQ(steps, (std::vector<int64_t>{4, 5, 6}));
  EXPECT_EQ(last.val_loss, whole.val_loss);
  EXPECT_EQ(weights_in(last), weights_in(whole));
}

TEST_F(Library, PrintsNothingUnlessAskedAndLeavesSignalsAlone) {
  testing::internal::CaptureStdout();
  testing::internal::CaptureStderr();
  const lm::TrainResult result = lm::Trainer(settings("silent")).train([](const lm::TrainStep&) {
    return has_default_signal_handlers();
  });
  std::string log;
  lm::set_log([&](std::string_view line) { log += line; });
  lm::Trainer(settings("logged")).train();
  lm::set_log({});
  EXPECT_EQ(testing::internal::GetCapturedStdout() + testing::internal::GetCapturedStderr(), "");
  EXPECT_FALSE(result.stopped);
  EXPECT_THAT(log, testing::HasSubstr("step 6/6"));
}

TEST_F(Library, NoBadSettingIsIgnored) {
  using Flags = decltype(lm::TrainSettings::flags);
  const std::vector<std::pair<Flags, std::string>> cases{
      {{{"--colour", {"red"}}}, "no flag --colour"}, {{{"--gpus", {"2"}}}, "no flag --gpus"},
      {{{"--steps", {"2"}}}, "set twice"},           {{{"--dropout", {}}}, "has 0 values"},
      {{{"--clip", {"1", "2"}}}, "has 2 values"},    {{{"--rslora", {"no"}}}, "takes no value"},
      {{{"--rslora", {}}}, "needs --lora"},          {{{"--dropout", {"1"}}}, "--dropout 1"}};
  for (const auto& [flags, phrase] : cases) {
    lm::TrainSettings bad = settings("bad");
    bad.flags = flags;
    expect_rejected([&] { const lm::Trainer trainer(bad); }, {phrase});
  }
  EXPECT_FALSE(std::filesystem::exists(settings("bad").out));
}

TEST_F(Library, ATrainedModelStreamsItsAnswer) {
  lm::TrainSettings longer = settings("run");
  longer.steps = 60;
  longer.lr = 0.02;
  longer.val_every = 0;
  const lm::Model model(lm::Trainer(longer).train().model);
  const lm::Prompt prompt = model.tokenizer().chat_prompt({{"user", "Glaze?"}});
  lm::Generator generator(model, {.device = lm::DeviceChoice::kCpu});
  const lm::AnswerSettings greedy{.temperature = 0};

  EXPECT_THROW(generator.generate(prompt, greedy, [](auto) -> bool { throw std::bad_cast(); }),
               std::bad_cast);
  const lm::Answer cut = generator.generate(prompt, greedy, [](auto text) { return text != "l"; });
  EXPECT_EQ(cut.text, "Bl");
  EXPECT_EQ(cut.finish, lm::FinishReason::kCancelled);
  std::vector<std::string> pieces;
  const lm::Answer whole = generator.generate(prompt, greedy, [&](std::string_view text) {
    pieces.emplace_back(text);
    return true;
  });
  EXPECT_EQ(pieces, (std::vector<std::string>{"B", "l", "", "å", ".", ""}));
  EXPECT_EQ(whole.finish, lm::FinishReason::kStop);

  const lm::Prompt other = model.tokenizer().text_prompt("Cl");
  const std::vector<lm::Answer> both =
      generator.generate_all({other, prompt}, {.max_tokens = 2, .temperature = 0});
  EXPECT_EQ(both.at(1).text, "Bl");
  EXPECT_EQ(both.at(1).finish, lm::FinishReason::kLength);
  expect_rejected([&] { generator.generate(prompt, {.top_p = 2}); }, {"--top-p 2"});
  expect_rejected([&] { generator.generate({{999}}); }, {"the id 999"});
}

TEST(LibraryDefaults, AChatRunsToTheEndAndSamplesAsItsModelDoes) {
  const TempFolder folder;
  const std::string file =
      folder.write("template.jinja",
                   "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}{{ mood }}");
  const lm::Tokenizer tokenizer = lm::Tokenizer("bytes").with_chat_template(file);
  lm::Prompt prompt =
      tokenizer.with_chat_template_kwargs(R"({"mood": "!"})").chat_prompt({{"user", "a"}});
  EXPECT_THAT(prompt.tokens, testing::ElementsAre('a', 256, '!'));
  EXPECT_THAT(tokenizer.text_prompt("a<|endoftext|>").tokens, testing::ElementsAre('a', 256));
  prompt.stop_tokens.clear();

  Tokenizer::bytes().save(folder / "");
  std::ignore = folder.write("generation_config.json", R"({"top_k": 1})");
  const lm::Model model("arch=llama,layers=1,heads=2,channels=16,context=200,mlp=32", folder / "");
  lm::Generator generator(model, {.device = lm::DeviceChoice::kCpu});
  const lm::Answer answer = generator.generate(prompt);
  EXPECT_EQ(answer.tokens.size(), 201 - prompt.tokens.size());
  EXPECT_EQ(answer.tokens, generator.generate(prompt, {.temperature = 0}).tokens);
  EXPECT_NE(answer.tokens, generator.generate(prompt, {.top_k = 0}).tokens);
}

TEST_F(Library, ATokenizerKeepsTextAsText) {
  const lm::Tokenizer bytes("bytes");
  EXPECT_EQ(bytes.encode("å"), (std::vector<int32_t>{0xc3, 0xa5}));
  EXPECT_EQ(bytes.encode("<|endoftext|>").size(), 13);
  EXPECT_EQ(bytes.decode(bytes.encode("Blå")), "Blå");
  expect_rejected([&] { std::ignore = bytes.encode("a\xff"); }, {"byte 1"});
  expect_rejected([&] { std::ignore = bytes.decode(std::array{-1}); }, {"no token -1"});
  expect_rejected([&] { std::ignore = bytes.chat_prompt({{"user", "a"}}); }, {"template"});
  expect_rejected([&] { std::ignore = bytes.chat_prompt({{"potter", "a"}}); }, {"potter"});
}

}  // namespace
}  // namespace kiln::test
