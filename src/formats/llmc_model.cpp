#include "formats/llmc_model.h"

#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln {
namespace {

constexpr int32_t kMagic = 20240326;
constexpr int32_t kUnpaddedVersion = 1;
constexpr int32_t kFp32Version = 3;
constexpr int32_t kBf16Version = 5;

struct Layout {
  Config config;
  int64_t stored_vocab;
  Tensor body;
};

Layout read_layout(const MappedFile& file) {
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

std::vector<Parameter> in_llmc_order(const Weights& weights) {
  constexpr int64_t kEmbeddings = 2;
  constexpr int64_t kPerBlock = 12;
  std::vector<Parameter> ordered = weights.parameters;
  const int64_t layers = weights.config.layers;
  for (int64_t kind = 0; kind < kPerBlock; ++kind) {
    for (int64_t layer = 0; layer < layers; ++layer) {
      ordered[kEmbeddings + kind * layers + layer] =
          weights.parameters[kEmbeddings + layer * kPerBlock + kind];
    }
  }
  return ordered;
}

std::vector<Tensor> padded_in_llmc_order(const Weights& weights) {
  std::vector<Tensor> tensors;
  for (const Parameter& parameter : in_llmc_order(weights))
    tensors.push_back((parameter.offset == 0 ? weights.wte : parameter.tensor).flat());
  return tensors;
}

int64_t llmc_element_count(const Config& config, int64_t stored_vocab) {
  return config.parameter_count() + (stored_vocab - config.vocab) * config.channels;
}

Weights weights_from_llmc_layout(const Tensor& flat, const Config& config, int64_t stored_vocab) {
  Weights weights = host_weights(config);
  int64_t offset = 0;
  for (const Parameter& parameter : in_llmc_order(weights)) {
    convert_on_host(flat.slice(offset, parameter.tensor.size()), parameter.tensor);
    offset += parameter.offset == 0 ? stored_vocab * config.channels : parameter.tensor.size();
  }
  return weights;
}

Config read_llmc_config(const MappedFile& file) { return read_layout(file).config; }

Weights read_llmc_model(const MappedFile& file) {
  const Layout layout = read_layout(file);
  return weights_from_llmc_layout(layout.body, layout.config, layout.stored_vocab);
}

void write_llmc_model(const Weights& weights, DType dtype, const Path& path) {
  const Config& c = weights.config;
  const auto word = [](int64_t value) { return static_cast<int32_t>(value); };
  const LlmcHeader header{{kMagic, dtype == DType::kBF16 ? kBf16Version : kFp32Version,
                           word(c.context), word(c.vocab), word(c.layers), word(c.heads),
                           word(c.channels), word(c.padded_vocab())}};
  FileWriter writer(path);
  writer.write(header.bytes());
  for (const Tensor& tensor : padded_in_llmc_order(weights))
    writer.write(with_dtype(tensor, dtype));
  writer.commit();
}

}  // namespace kiln
