#include "data/hellaswag.h"

#include <algorithm>

#include "data/choice_records.h"
#include "data/records.h"
#include "system/json.h"

namespace kiln {
namespace {

constexpr int32_t kMagic = 20240522;
constexpr int32_t kQuestionMark = 65535;
constexpr int kLlmcEndings = 4;

/// HellaSwag's context is running text, of which the model sees as much as fits. Any other question
/// must fit whole.
void fit_to_model(Question& question, bool is_hellaswag, const Config& config,
                  const std::string& place) {
  const auto check = [&](const std::vector<int32_t>& ids) {
    if (ids.empty()) reject("{}: its context or one of its endings is empty", place);
    if (const int32_t id = *std::max_element(ids.begin(), ids.end()); id >= config.vocab) {
      reject("{}: it has the id {}, and the model's vocabulary ends at {}", place, id,
             config.vocab - 1);
    }
  };
  check(question.context);
  int64_t longest = 0;
  for (const std::vector<int32_t>& ending : question.endings) {
    check(ending);
    longest = std::max(longest, std::ssize(ending));
  }
  if (longest > config.context)
    reject("{}: an ending has {} tokens, and the model's context is {}", place, longest,
           config.context);
  // An ending's last token is only a target and never an input, so it takes no place.
  const int64_t excess = std::ssize(question.context) + longest - 1 - config.context;
  if (excess > 0 && !is_hellaswag) {
    reject("{}: with its longest choice it has {} tokens, and the model's context is {}", place,
           config.context + excess, config.context);
  }
  if (excess > 0)
    question.context.erase(question.context.begin(), question.context.begin() + excess);
}

/// Reads the uint16 words of llm.c's HellaSwag file in order.
class Words {
 public:
  explicit Words(const MappedFile& file) : file_(file) {}

  int32_t next() { return *take(1); }
  std::vector<int32_t> next_list() {
    const int32_t count = next();
    if (count == 0) return {};
    const uint16_t* ids = take(count);
    return {ids, ids + count};
  }
  [[nodiscard]] int64_t offset() const { return offset_; }

 private:
  const uint16_t* take(int64_t count) {
    const Tensor bytes = file_.view(offset_, {2 * count}, DType::kU8);
    offset_ += 2 * count;
    return static_cast<const uint16_t*>(bytes.data());
  }

  const MappedFile& file_;
  int64_t offset_ = LlmcHeader::kBytes;
};

std::vector<Question> read_tokenized(const MappedFile& file, const Config& config) {
  const LlmcHeader header = LlmcHeader::read(file, kMagic, "llm.c's HellaSwag file");
  if (header.version() != 1) reject("{} has version {}; expected 1", file.name(), header.version());
  std::vector<Question> questions;
  Words words(file);
  for (int64_t index = 0; index < header.words[2]; ++index) {
    const std::string place = fmt::format("{}, example {}", file.name(), index);
    const auto expect = [&](std::string_view what, int64_t found, int64_t wanted) {
      if (found != wanted)
        reject("{} is damaged: its {} is {}, expected {}", place, what, found, wanted);
    };
    const int64_t start = words.offset();
    expect("first word", words.next(), kQuestionMark);
    const int32_t bytes = words.next();
    expect("index", words.next(), index);
    Question& question = questions.emplace_back();
    question.label = words.next();
    if (question.label >= kLlmcEndings)
      reject("{}: its label is {}, expected 0 to 3", place, question.label);
    expect("count of endings", words.next(), kLlmcEndings);
    question.endings.resize(kLlmcEndings);
    question.context = words.next_list();
    for (std::vector<int32_t>& ending : question.endings) ending = words.next_list();
    expect("size", bytes, words.offset() - start);
    fit_to_model(question, true, config, place);
  }
  return questions;
}

Question question_from(const ChoiceRecord& record, BpeEncoder& encoder) {
  Question question{.context = {}, .endings = {}, .label = record.answer};
  encoder.encode(record.question, question.context);
  for (const std::string& choice : record.choices)
    encoder.encode(fmt::format(" {}", choice), question.endings.emplace_back(), true);
  return question;
}

std::vector<Question> read_records(const Path& path, const Tokenizer& tokenizer,
                                   const Config& config) {
  BpeEncoder encoder = tokenizer.encoder(false, input_name(path));
  std::vector<Question> questions;
  Notices notices;
  const bool is_table = path.extension() == ".parquet" || path.extension() == ".arrow";
  const DataFile file = open_data_file(path, {is_table ? TextFormat::kAuto : TextFormat::kJson},
                                       choice_fields(), notices);
  if (!file.records) reject("{} holds no records", input_name(path));
  while (const std::optional<RecordBatch> batch = file.records->next()) {
    batch->for_each([&](const ParsedJson& json, const std::string& place) {
      const ChoiceRecord record = read_choice_record(json, place);
      Question& question = questions.emplace_back(question_from(record, encoder));
      // A model with a start token of its own has never seen text without it.
      if (tokenizer.document_end())
        question.context.insert(question.context.begin(), tokenizer.document_start());
      fit_to_model(question, record.is_hellaswag, config, place);
    });
  }
  return questions;
}

}  // namespace

bool is_tokenized_hellaswag(const Path& path) {
  return path.extension() == ".bin" ||
         (std::filesystem::is_regular_file(path) && magic_of(MappedFile(path)) == kMagic);
}

std::vector<Question> read_hellaswag(const Path& path, const Tokenizer& tokenizer,
                                     const Config& config) {
  std::vector<Question> questions = is_tokenized_hellaswag(path)
                                        ? read_tokenized(MappedFile(path), config)
                                        : read_records(path, tokenizer, config);
  if (questions.empty()) reject("{} has no examples", input_name(path));
  return questions;
}

std::string identity_of(const std::vector<Question>& questions) {
  uint32_t checksum = 0;
  for (const Question& question : questions) {
    checksum = crc32_of(bytes_of_value(question.label), checksum);
    checksum = crc32_of(bytes_of(std::span(question.context)), checksum);
    for (const std::vector<int32_t>& ending : question.endings)
      checksum = crc32_of(bytes_of(std::span(ending)), checksum);
  }
  return fmt::format("{} questions with the checksum {:08x}", questions.size(), checksum);
}

}  // namespace kiln
