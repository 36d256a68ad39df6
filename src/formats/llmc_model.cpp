#include "formats/llmc_model.h"

#include <algorithm>
#include <map>

#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln {
namespace {

constexpr int32_t kMagic = 20240326;
constexpr int32_t kUnpaddedVersion = 1;
constexpr int32_t kFp32Version = 3;
constexpr int32_t kBf16Version = 5;

struct StoredModel {
  Config config;
  int64_t stored_vocab;
  Tensor body;
};

StoredModel read_header(const MappedFile& file) {
  const LlmcHeader header = LlmcHeader::read(file, kMagic, "an llm.c model");
  const int32_t version = header.version();
  if (version != kUnpaddedVersion && version != kFp32Version && version != kBf16Version) {
    reject("{} is an llm.c model of version {}; expected 1, 3 or 5", file.name(), version);
  }
  const auto& h = header.words;
  const Config config{
      .layers = h[4], .heads = h[5], .channels = h[6], .context = h[2], .vocab = h[3]};
  config.validate(file.name());
  const int64_t stored_vocab = version == kUnpaddedVersion ? config.vocab : h[7];
  if (stored_vocab < config.vocab) {
    reject("{}: the padded vocabulary is {}, expected at least {}", file.name(), stored_vocab,
           config.vocab);
  }
  const DType dtype = version == kBf16Version ? DType::kBF16 : DType::kF32;
  const int64_t count = llmc_element_count(config, stored_vocab);
  const int64_t expected = LlmcHeader::kBytes + count * size_of(dtype);
  if (file.size() < expected) {
    reject("{} is cut short: {} needs {} bytes, found {}", file.name(), to_string(config), expected,
           file.size());
  }
  return {config, stored_vocab, file.view(LlmcHeader::kBytes, {count}, dtype)};
}

}  // namespace

std::vector<LlmcPlace> llmc_layout(const Config& config, int64_t stored_vocab) {
  if (!config.is_plain_gpt2())
    reject("llm.c's files hold only plain GPT-2, and not {}", to_string(config));
  std::vector<Parameter> ordered = ParameterTable(config).parameters;
  // A kind of parameter takes the place in the table of its first layer's.
  std::map<std::pair<std::string, Role>, int64_t> first_of_kind;
  for (const Parameter& parameter : ordered)
    first_of_kind.emplace(std::pair(parameter.part, parameter.role), parameter.index);
  std::ranges::sort(ordered, {}, [&](const Parameter& parameter) {
    return std::pair(first_of_kind.at({parameter.part, parameter.role}), parameter.layer);
  });
  std::vector<LlmcPlace> places;
  Span span;
  for (const Parameter& parameter : ordered) {
    span = {span.end(), places.empty() ? stored_vocab * config.channels : parameter.shape.size()};
    places.push_back({parameter, span});
  }
  return places;
}

int64_t llmc_element_count(const Config& config, int64_t stored_vocab) {
  return config.parameter_count() + (stored_vocab - config.vocab) * config.channels;
}

WeightSource weights_from_llmc_layout(const Tensor& flat, const Config& config,
                                      int64_t stored_vocab) {
  std::map<int64_t, int64_t> offsets;
  for (const auto& [parameter, span] : llmc_layout(config, stored_vocab))
    offsets[parameter.index] = span.first;
  return {config, [flat, offsets](const Parameter& parameter) {
            Tensor copy = host_tensor(parameter.shape, flat.dtype());
            convert_on_host(flat.slice(offsets.at(parameter.index), copy.size()), copy);
            return copy;
          }};
}

Tensor padded_for_llmc(const Tensor& tensor, const LlmcPlace& place, DType dtype) {
  if (tensor.size() == place.span.count) return with_dtype(tensor, dtype).flat();
  Tensor padded = host_tensor({place.span.count}, dtype);
  convert_on_host(tensor, padded.slice(0, tensor.size()));
  return padded;
}

WeightSource open_llmc_model(const MappedFile& file) {
  const StoredModel stored = read_header(file);
  WeightSource source = weights_from_llmc_layout(stored.body, stored.config, stored.stored_vocab);
  source.read = [file, read = source.read](const Parameter& parameter) {
    Tensor tensor = read(parameter);
    file.release_pages();
    return tensor;
  };
  return source;
}

void write_llmc_model(const WeightSource& weights, DType dtype, const Path& path,
                      IfTaken if_taken) {
  const Config& c = weights.config;
  const std::vector<LlmcPlace> places = llmc_layout(c, c.padded_vocab());
  const auto word = [](int64_t value) { return static_cast<int32_t>(value); };
  const LlmcHeader header{{kMagic, dtype == DType::kBF16 ? kBf16Version : kFp32Version,
                           word(c.context), word(c.vocab), word(c.layers), word(c.heads),
                           word(c.channels), word(c.padded_vocab())}};
  FileWriter writer(path, if_taken);
  writer.write(header.bytes());
  for (const LlmcPlace& place : places)
    writer.write(padded_for_llmc(weights.read(place.parameter), place, dtype));
  writer.commit();
}

}  // namespace kiln
