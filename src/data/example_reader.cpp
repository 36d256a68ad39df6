// Reads files of records as examples.

#include <omp.h>

#include "data/example_encoder.h"
#include "data/examples.h"
#include "data/file_kind.h"
#include "data/labelled_forms.h"
#include "data/preference_forms.h"
#include "data/problem_forms.h"
#include "data/record_formats.h"
#include "data/record_turns.h"
#include "data/shard.h"
#include "system/status_line.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln {
namespace {

/// Runs `work`, and names the record's place in its error.
template <class Work>
void at_record(const RawRecord& record, const std::string& source, const Work& work) try {
  work();
} catch (const InputError& error) {
  reject("{}: {}", record.place(source), error.what());
}

/// JSON is parsed by the templates' parser, which keeps the order of its keys.
jinja::Value value_of(const RawRecord& record, const std::string& source) {
  if (!record.faulty_column.empty())
    reject(R"({}; --ignore-field "{}" leaves it out)", record.fault, record.faulty_column);
  jinja::Value value;
  const auto parse = [&](std::string_view json) {
    at_record(record, source, [&] { value = jinja::parse_json(json); });
    return value.is(jinja::Kind::kDict);
  };
  if (record.fault.empty() && parse(record.json)) return value;
  // The batch names any fault, and gives a row of strings.
  RecordBatch{source, {record}}.for_each([&](const ParsedJson& row, const std::string& place) {
    if (!parse(record.json.empty() ? row.dump() : with_null_for_non_numbers(record.json)))
      reject("{}: it has too many values for an example", place);
  });
  return value;
}

/// Calls `body` with each record until it returns true. Bad ones are left for the real reading.
template <class Body>
void search_records(const RecordBatch& batch, const Body& body) {
  bool is_done = false;
  for (auto record = batch.records.begin(); !is_done && record != batch.records.end(); ++record) {
    try {
      is_done = body(value_of(*record, batch.source));
    } catch (const InputError&) {
      continue;
    }
  }
}

/// The first answer that `ask` gives for a record, or false for a file that has no records. Nothing
/// if the file is empty, or if its first records do not tell.
std::optional<bool> ask_first_records(
    const Path& path, const TextOptions& reading, const ExampleForms& forms, Notices& notices,
    const std::function<std::optional<bool>(const jinja::Value&)>& ask) try {
  const std::optional<FileStatus> status = path == kStdin ? std::nullopt : status_of(path);
  if (!status || !status->is_regular || status->size == 0) return std::nullopt;
  const bool is_named_text = reading.format == TextFormat::kAuto &&
                             format_by_name(path, reading.rules) == TextFormat::kPlain;
  if (is_named_text || is_shard(path)) return false;
  const DataFile file =
      open_data_file(path, reading, forms.main_fields(), notices, forms.other_fields());
  if (!file.records) return false;
  std::optional<bool> answer;
  search_records(file.records->next().value_or(RecordBatch()), [&](const jinja::Value& record) {
    answer = ask(record);
    return answer.has_value();
  });
  return answer;
} catch (const InputError&) {
  return std::nullopt;  // The real reading reports it.
}

class ExampleReader {
 public:
  ExampleReader(const Tokenizer& tokenizer, const TextOptions& reading,
                const ExampleOptions& options, int64_t seq)
      : reading_(reading), options_(options), forms_(options), seq_(seq), all_{tokenizer} {
    all_.are_preferences = options.kind == RecordKind::kPreferences;
    if (all_.are_preferences) preferences_.emplace(options);
    if (options.kind == RecordKind::kLabelled) labelled_.emplace(options);
    if (options.reads_problems()) problems_.emplace(options);
  }

  void read(const Path& path) {
    const DataFile file = problems_ ? open_problems(path)
                                    : open_data_file(path, reading_, forms_.main_fields(), notices_,
                                                     forms_.other_fields());
    if (!file.records && file.input->peek().empty()) return;
    if (!file.records) {
      reject(
          "{} is plain text, and chats or pairs were expected; if it holds records, --format "
          "names their format",
          input_name(path));
    }
    while (std::optional<RecordBatch> batch = next_batch(*file.records)) {
      if (problems_) require_all_columns(*batch, options_.ignored_fields);
      jobs_.push_back({std::move(*batch)});
      if (std::ssize(jobs_) >= 8 * omp_get_max_threads()) run_jobs();
    }
  }

  Examples finish() {
    run_jobs();
    notices_.print_totals();
    if (!options_.system.empty() && all_.size() > 0 && !has_given_system_ &&
        !options_.system_may_go_unused) {
      reject(
          "--system is for chats with no system prompt, and each of these has its own; "
          "--ignore-field leaves out a field that holds one");
    }
    all_.fields = fields_.result();
    return std::move(all_);
  }

 private:
  struct Job {
    RecordBatch batch;
    Examples examples{};
    FieldTally fields{};
    bool has_given_system = false;
    std::string first_skipped{};
    std::exception_ptr error{};
  };

  /// A reward may want any column.
  [[nodiscard]] DataFile open_problems(const Path& path) {
    return open_with_all_columns(
        path, reading_, all_names({forms_.main_fields(), usual_fields::other_prompts}), notices_,
        all_names({forms_.other_fields(), problems_ ? problems_->answer_names() : FieldNames()}),
        options_.ignored_fields);
  }

  [[nodiscard]] Conversation first_conversation(const jinja::Value& record) const {
    FieldTally unneeded;
    if (problems_) return problems_->read(record, {}, unneeded).first;
    if (labelled_) return labelled_->read(record, {}, unneeded)[0].first;
    return preferences_ ? preferences_->read(record, {}, unneeded)[0]
                        : forms_.read(record, {}, unneeded);
  }

  /// A fault in the waiting records goes first, since it may be the cause of a later one.
  std::optional<RecordBatch> next_batch(RecordReader& records) try {
    return records.next();
  } catch (const InputError&) {
    run_jobs();
    throw;
  }

  /// The first good record decides whether a base model needs a template.
  void make_encoders() {
    bool has_plain_pairs = true;
    search_records(jobs_[0].batch, [&](const jinja::Value& record) {
      has_plain_pairs = first_conversation(record).is_plain_pair;
      return true;
    });
    const ExampleEncoder encoder(all_.tokenizer, reading_, options_, has_plain_pairs);
    encoders_ = std::vector(omp_get_max_threads(), encoder);
    all_.tokenizer = encoder.tokenizer();
  }

  void add_record(const jinja::Value& record, const ExampleOrigin& origin, Job& job,
                  ExampleEncoder& encoder) const {
    const auto encode = [&](const Conversation& conversation) {
      account_for_turn_fields(conversation.messages, encoder.template_source(), job.fields);
      job.has_given_system = job.has_given_system || conversation.has_given_system;
      std::vector<Example> examples = encoder.encode(conversation);
      if (examples.empty()) examples.emplace_back();  // An empty one is counted as unanswered.
      return examples;
    };
    if (problems_) {
      const auto [conversation, problem] =
          problems_->read(record, job.batch.unread_columns, job.fields);
      const Example example = encode(conversation).back();
      job.examples.add(example.ids, example.scored, seq_, origin);
      job.examples.problems.resize(job.examples.size(), problem);
      return;
    }
    const auto as_one_sequence = [&](const Conversation& conversation) {
      const std::vector<Example> examples = encode(conversation);
      if (examples.size() > 1)
        reject("an answer has several turns, which this template cannot write as one sequence");
      return examples[0];
    };
    if (labelled_) {
      for (const auto& [conversation, is_desirable] :
           labelled_->read(record, job.batch.unread_columns, job.fields)) {
        const Example example = as_one_sequence(conversation);
        job.examples.add(example.ids, example.scored, seq_, origin);
        job.examples.is_desirable.resize(job.examples.size(), is_desirable ? 1 : 0);
      }
      return;
    }
    if (!preferences_) {
      for (const Example& example :
           encode(forms_.read(record, job.batch.unread_columns, job.fields)))
        job.examples.add(example.ids, example.scored, seq_, origin);
      return;
    }
    const auto [chosen, rejected] =
        preferences_->read(record, job.batch.unread_columns, job.fields);
    const std::array sides{as_one_sequence(chosen), as_one_sequence(rejected)};
    job.examples.add_preference(sides[0], sides[1], seq_, origin);
  }

  void run(Job& job, ExampleEncoder& encoder) const {
    for (const RawRecord& record : job.batch.records) {
      try {
        const jinja::Value value = value_of(record, job.batch.source);
        at_record(record, job.batch.source, [&] {
          add_record(value, {job.batch.source, record.row, record.line}, job, encoder);
        });
      } catch (const InputError& error) {
        if (!reading_.skip_bad_records)
          reject("{} (--skip-bad-records leaves out such records)", error.what());
        if (job.examples.skipped++ == 0) job.first_skipped = error.what();
      }
    }
  }

  void run_jobs() {
    if (jobs_.empty()) return;
    if (encoders_.empty()) make_encoders();
#pragma omp parallel for schedule(dynamic)
    for (Job& job : jobs_) {
      try {
        run(job, encoders_[omp_get_thread_num()]);
      } catch (...) {
        job.error = std::current_exception();
      }
    }
    for (const Job& job : std::exchange(jobs_, {})) {
      if (job.error) std::rethrow_exception(job.error);
      if (job.examples.skipped > 0) {
        notices_.add("bad records were skipped", "skipped a bad record: " + job.first_skipped,
                     job.examples.skipped);
      }
      all_.append(job.examples);
      fields_.add(job.fields);
      has_given_system_ = has_given_system_ || job.has_given_system;
    }
    status_.update(fmt::format("tokenizing: {} examples, {} tokens", all_.size(), all_.ids.size()));
  }

  const TextOptions& reading_;
  const ExampleOptions& options_;
  ExampleForms forms_;
  std::optional<PreferenceForms> preferences_;
  std::optional<LabelledForms> labelled_;
  std::optional<ProblemForms> problems_;
  int64_t seq_;
  Examples all_;
  FieldTally fields_;
  bool has_given_system_ = false;
  std::vector<Job> jobs_;
  std::vector<ExampleEncoder> encoders_;
  Notices notices_;
  StatusLine status_;
};

}  // namespace

bool holds_preferences(const std::vector<Path>& files, const TextOptions& reading,
                       const ExampleOptions& options) {
  const bool takes_one =
      !options.completion_fields.empty() ||
      std::ranges::count(usual_fields::preferences, normal_name(options.messages_field)) > 0;
  if (files.empty() || takes_one || !reading.fields.empty()) return false;
  Notices notices;
  const auto ask = [&](const jinja::Value& record) {
    return PreferenceForms::has_form(record, options);
  };
  return ask_first_records(files[0], reading, ExampleForms(options), notices, ask).value_or(false);
}

bool holds_only_prompts(const std::vector<Path>& files, const TextOptions& reading,
                        const ExampleOptions& options) {
  if (files.empty() || !reading.fields.empty()) return false;
  Notices notices;
  const auto ask = [&](const jinja::Value& record) {
    FieldTally unneeded;
    return !ProblemForms(options).read(record, {}, unneeded).second.answer;
  };
  return ask_first_records(files[0], reading, ExampleForms(options), notices, ask).value_or(false);
}

bool has_fields(const std::vector<Path>& files, const TextOptions& reading,
                const FieldNames& names) {
  Notices notices;
  const auto ask = [&](const jinja::Value& record) {
    RecordFields fields(record, {});
    return std::ranges::none_of(
        names, [&](const std::string& name) { return fields.present({name}).empty(); });
  };
  const ExampleForms forms({.prompt_fields = names});
  return !files.empty() &&
         ask_first_records(files[0], reading, forms, notices, ask).value_or(false);
}

bool holds_examples(const std::vector<Path>& files, const TextOptions& reading,
                    const ExampleOptions& options) {
  if (options.names_fields() || options.kind != RecordKind::kExamples) return true;
  if (!reading.fields.empty() || !reading.rules.all_formats) return false;
  const ExampleForms forms(options);
  Notices notices;
  const auto is_example = [&](const jinja::Value& record) {
    return forms.is_text(record) || forms.has_form(record) ? std::optional(!forms.is_text(record))
                                                           : std::nullopt;
  };
  const Path* text = nullptr;
  const Path* examples = nullptr;
  for (const Path& path : files) {
    if (const std::optional<bool> answer =
            ask_first_records(path, reading, forms, notices, is_example))
      (*answer ? examples : text) = &path;
    if (text != nullptr && examples != nullptr) {
      reject("{} holds examples and {} holds text; the data must be all of one kind",
             input_name(*examples), input_name(*text));
    }
  }
  return examples != nullptr;
}

Examples read_examples(const std::vector<Path>& files, const Tokenizer& tokenizer,
                       const TextOptions& reading, const ExampleOptions& options, int64_t seq) {
  if (!reading.fields.empty() || reading.raw)
    reject("{} applies to text, and not to examples", reading.raw ? "--raw" : "--text-field");
  ExampleReader reader(tokenizer, reading, options, seq);
  for (const Path& path : files) reader.read(path);
  return reader.finish();
}

}  // namespace kiln
