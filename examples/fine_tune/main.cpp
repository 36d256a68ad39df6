// Fine-tunes a model on a file of chats, and then answers each line that you type.

#include <kiln/trainer.h>

#include <iostream>

namespace lm = kiln::lm;

int main(int argc, char** argv) try {
  if (argc != 4) throw kiln::InputError("usage: fine_tune MODEL CHATS OUT");

  lm::Trainer trainer({.model = argv[1], .data = {argv[2]}, .out = argv[3], .lora = 16});
  std::cerr << trainer.overview() << '\n';
  const lm::TrainResult result = trainer.train([](const lm::TrainStep& step) {
    if (step.val_loss) std::cerr << "step " << step.step << ": " << *step.val_loss << '\n';
    return step.val_loss.value_or(1) > 0.01;  // Returning false saves the run and ends it.
  });

  const lm::Model model(result.model);
  lm::Generator generator(model);
  std::vector<lm::Message> chat;
  for (std::string line; std::getline(std::cin, line);) {
    chat.push_back({"user", line});
    const lm::Prompt prompt = model.tokenizer().chat_prompt(chat);
    const lm::Answer answer = generator.generate(prompt, {.temperature = 0}, [](auto text) {
      std::cout << text << std::flush;
      return true;
    });
    std::cout << '\n';
    chat.push_back({"assistant", answer.text});
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
