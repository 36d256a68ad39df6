// kiln._native: the library's trainer and generator, for python/kiln. Settings cross as the flags'
// texts, so that their tables stay the only lists of them. python/kiln/_native.pyi has the types.

#include "data/arrow/module.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "distributed/cores.h"
#include "kiln/trainer.h"
#include "settings/answer_settings.h"
#include "settings/train_settings.h"
#include "system/http.h"
#include "system/module.h"
#include "system/status_line.h"
#include "system/terminal.h"
#include "system/utf8.h"

namespace nb = nanobind;

namespace kiln {
namespace {

std::string printable(std::string_view text) { return with_controls_escaped(repaired_utf8(text)); }

/// Lasts for a call that may take long, or log. OpenMP's number of threads belongs to each thread.
struct LongCall {
  LongCall() { distributed::split_cores_among(1, 1); }
  nb::gil_scoped_release release;
};

SettingsTable generator_rows(lm::GeneratorSettings& settings) {
  static constexpr std::array<std::string_view, 3> kDevices{"auto", "cpu", "cuda"};
  static constexpr std::array<std::string_view, 3> kPrecisions{"auto", "fp32", "bf16"};
  static constexpr std::array<std::string_view, 5> kFormats{"auto", "none", "fp8", "int4", "nf4"};
  return {Setting::choice("--device", settings.device, kDevices),
          Setting::choice("--precision", settings.precision, kPrecisions),
          Setting::choice("--quantize", settings.quantize, kFormats),
          Setting::number("--batch", settings.batch, kPositive),
          Setting::number("--cache-memory", settings.cache_mib, kPositive),
          Setting::toggle("--ignore-generation-config", settings.ignore_generation_config)};
}

template <class Settings>
std::vector<std::string> flag_names(SettingsTable (*rows_of)(Settings&)) {
  Settings settings;
  std::vector<std::string> names;
  for (const Setting& row : rows_of(settings)) names.push_back(row.name);
  return names;
}

lm::AnswerSettings answer_settings(const StoredFlags& flags) {
  lm::AnswerSettings settings;
  set_flags(table_of(settings), flags);
  return settings;
}

void save_arrow_stream(const nb::capsule& capsule, const std::string& path) {
  void* stream = capsule.data("arrow_array_stream");
  const LongCall call;
  const Module arrow("arrow");
  if (!arrow.error().empty()) fail("Apache Arrow cannot be loaded: {}", arrow.error());
  reinterpret_cast<decltype(&kiln_arrow_save_stream)>(arrow.symbol("kiln_arrow_save_stream"))(
      stream, path.c_str());
}

void translate_error(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    PyErr_SetString(PyExc_ValueError, printable(error.what()).c_str());
  } catch (const Error& error) {
    PyErr_SetString(PyExc_RuntimeError, printable(error.what()).c_str());
  }
}

void bind_training(nb::module_& module) {
  using Score = decltype(lm::RewardFunction::score);
  nb::class_<lm::Attempt>(module, "Attempt")
      .def_ro("prompt", &lm::Attempt::prompt)
      .def_ro("completion", &lm::Attempt::completion)
      .def_ro("tokens", &lm::Attempt::tokens)
      .def_ro("record", &lm::Attempt::record);
  nb::class_<lm::TrainResult>(module, "TrainResult")
      .def_ro("model", &lm::TrainResult::model)
      .def_ro("steps", &lm::TrainResult::steps)
      .def_ro("loss", &lm::TrainResult::loss)
      .def_ro("val_loss", &lm::TrainResult::val_loss)
      .def_ro("stopped", &lm::TrainResult::stopped)
      .def_ro("sample", &lm::TrainResult::sample)
      .def_prop_ro("best_model", [](const lm::TrainResult& result) {
        return result.best ? std::optional(result.best->model) : std::nullopt;
      });
  nb::class_<lm::Trainer>(module, "Trainer")
      .def("__init__",
           [](lm::Trainer* self, const StoredFlags& flags,
              const std::map<std::string, Score>& rewards) {
             lm::TrainSettings settings{.flags = flags};
             for (const auto& [name, score] : rewards)
               settings.reward_functions.push_back({name, score});
             const LongCall call;
             new (self) lm::Trainer(settings);
           })
      .def("train", [](lm::Trainer& self,
                       const std::function<bool(std::map<std::string, double>)>& on_step) {
        const LongCall call;
        return self.train([&](const lm::TrainStep& step) { return on_step(step.metrics); });
      });
}

struct OpenModel {
  lm::Tokenizer tokenizer;
  lm::Generator generator;

  [[nodiscard]] lm::Prompt prompt_of(const std::string& text, bool is_chat) const {
    return is_chat ? tokenizer.chat_prompt_from_json(text) : tokenizer.text_prompt(text);
  }
};

void bind_generation(nb::module_& module) {
  nb::class_<lm::Answer>(module, "Answer")
      .def_ro("text", &lm::Answer::text)
      .def_ro("tokens", &lm::Answer::tokens)
      .def_prop_ro("is_cut", [](const lm::Answer& answer) {
        return answer.finish == lm::FinishReason::kLength;
      });
  nb::class_<OpenModel>(module, "Generator")
      .def("__init__",
           [](OpenModel* self, const std::string& spec, const std::string& tokenizer,
              const std::string& base, const StoredFlags& flags) {
             const LongCall call;
             lm::GeneratorSettings settings;
             set_flags(generator_rows(settings), flags);
             const lm::Model model(spec, tokenizer, base);
             new (self) OpenModel{model.tokenizer(), lm::Generator(model, settings)};
           })
      .def("answer",
           [](OpenModel& self, const std::string& prompt, bool is_chat, const StoredFlags& flags,
              const std::function<bool(std::string)>& on_text) {
             const LongCall call;
             return self.generator.generate(
                 self.prompt_of(prompt, is_chat), answer_settings(flags),
                 [&](std::string_view text) { return on_text(std::string(text)); });
           })
      .def("answer_all", [](OpenModel& self, const std::vector<std::string>& texts, bool are_chats,
                            const StoredFlags& flags) {
        const LongCall call;
        std::vector<lm::Prompt> prompts;
        prompts.reserve(texts.size());
        for (const std::string& text : texts) prompts.push_back(self.prompt_of(text, are_chats));
        return self.generator.generate_all(prompts, answer_settings(flags));
      });
}

std::vector<std::string> train_toggles() {
  TrainSettings settings;
  std::vector<std::string> names;
  for (const Setting& setting : table_of(settings)) {
    if (setting.type == Setting::Type::kToggle) names.push_back(setting.name);
  }
  return names;
}

void bind(nb::module_& module) {
  start_http();
  nb::set_leak_warnings(false);  // A daemon thread may still hold a generator at the exit.
  nb::register_exception_translator(translate_error);
  module.attr("CUDA_MAJOR") = KILN_CUDA_MAJOR;
  module.attr("TRAIN_FLAGS") = flag_names<TrainSettings>(table_of);
  module.attr("TRAIN_TOGGLES") = train_toggles();
  module.attr("ANSWER_FLAGS") = flag_names<lm::AnswerSettings>(table_of);
  module.attr("GENERATOR_FLAGS") = flag_names(generator_rows);
  module.def(
      "set_log",
      [](const std::function<void(std::string)>& listener) {
        const LongCall call;
        lm::set_log(listener ? [listener](std::string_view line) { listener(printable(line)); }
                             : std::function<void(std::string_view)>());
      },
      nb::arg().none());
  module.def("set_cancel_check", set_cancel_check, nb::arg().none());
  module.def("save_arrow_stream", save_arrow_stream);
  bind_training(module);
  bind_generation(module);
}

}  // namespace
}  // namespace kiln

NB_MODULE(_native, module) { kiln::bind(module); }  // NOLINT: the macro's own names and arrays.
