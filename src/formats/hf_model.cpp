#include "formats/hf_model.h"

#include <set>

#include "core/host_tensor.h"
#include "core/parse.h"
#include "formats/hf_names.h"
#include "model/families/config_json.h"
#include "system/log.h"

namespace kiln {
namespace {

constexpr const char* kHeadName = "lm_head.weight";

Shape stored_shape(const Parameter& parameter, const HfName& name) {
  if (parameter.role == Role::kConvolution) return {parameter.shape[0], 1, parameter.shape[1]};
  return name.transposed ? Shape{parameter.shape[1], parameter.shape[0]} : parameter.shape;
}

std::vector<Path> weight_files(const Path& folder) {
  if (std::filesystem::exists(folder / kHfWeightsName)) return {folder / kHfWeightsName};
  if (!std::filesystem::exists(folder / kHfIndexName)) {
    reject("{} has neither {} nor {}; kiln reads only safetensors", folder.string(), kHfWeightsName,
           kHfIndexName);
  }
  std::vector<Path> paths;
  for (const std::string& name : files_in_index(folder / kHfIndexName))
    paths.push_back(folder / name);
  return paths;
}

/// A folder's tensors, each checked against its config.
class StoredModel {
 public:
  StoredModel(const Path& folder, Config config)
      : folder_(folder), config_(std::move(config)), reader_(weight_files(folder)) {
    for (const std::string& name : reader_.names()) {
      if (const auto [other, is_new] = unused_.emplace(unwrapped_name(name), name); !is_new)
        reject("{}: {} and {} name the same tensor", folder_, other->second, name);
    }
    if (config_.tied) check_tying();
    for (const Parameter& parameter : ParameterTable(config_).parameters) {
      const HfName name = hf_name(parameter, *config_.family);
      const auto found = unused_.extract(name.name);
      reader_.check(stored_names_.emplace_back(found ? found.mapped() : name.prefix + name.name),
                    stored_shape(parameter, name));
      if (parameter.shape.rank() != 2 || parameter.is_used_in_fp32()) continue;
      std::erase_if(narrow_dtypes_, [&](HfDtype dtype) {
        return !reader_.is_stored_as(stored_names_.back(), dtype);
      });
    }
    check_the_rest();
  }

  [[nodiscard]] const Config& config() const { return config_; }
  /// The dtype of all matrices, or fp32 if they differ.
  [[nodiscard]] HfDtype dtype() const {
    return narrow_dtypes_.empty() ? HfDtype::kF32 : narrow_dtypes_[0];
  }

  [[nodiscard]] Tensor read(const Parameter& parameter) const {
    const HfName name = hf_name(parameter, *config_.family);
    const Tensor stored =
        reader_.read(stored_names_.at(parameter.index), stored_shape(parameter, name));
    return name.transposed ? transposed(with_dtype(stored, DType::kF32))
                           : stored.reshape(parameter.shape);
  }

  /// For a family that may be multimodal, the tensors that the text model does not use: the other
  /// towers, a layer for drafting tokens, and the keys and values of layers that share another's.
  [[nodiscard]] OtherParts others() const {
    OtherParts parts;
    if (config_.family->hf.multimodal_class.empty()) return parts;
    for (const auto& [name, stored] : unused_) {
      if (name != kHeadName) parts.tensors.push_back(reader_.raw(stored));
    }
    for (const char* name : kProcessorNames) {
      if (status_of(Path(folder_) / name))
        parts.files[name] = MappedFile(Path(folder_) / name).text();
    }
    return parts;
  }

 private:
  void check_tying() {
    const auto head = unused_.find(kHeadName);
    if (head == unused_.end()) return;
    // Of two tied tensors, a writer may keep one, and some keep the head.
    const Parameter embedding = ParameterTable(config_).parameters.front();
    const auto [stored, was_missing] =
        unused_.emplace(hf_name(embedding, *config_.family).name, head->second);
    if (was_missing || reader_.are_equal(stored->second, head->second, embedding.shape)) return;
    notice_once(
        fmt::format("{}: its config ties the head to the embedding, but {} differs and is used",
                    folder_, head->second));
    config_.tied = false;
  }

  /// Outside the blocks there may be other heads, which Transformers passes over too.
  void check_the_rest() const {
    const std::string_view blocks = config_.family->hf.blocks;
    for (const auto& [name, stored] : unused_) {
      const bool is_buffer = name.ends_with(".attn.bias") || name.ends_with(".masked_bias") ||
                             name.ends_with(".inv_freq");
      if (!name.starts_with(blocks) || is_buffer) continue;
      const std::string_view number =
          std::string_view(name).substr(0, name.find('.', blocks.size())).substr(blocks.size());
      const int64_t layer = parse_exactly<int64_t>(number).value_or(0);
      if (layer >= config_.layers) {
        reject("{}: it has the tensor {}, but {} is {}", folder_, stored,
               config_.family->hf.layers_field, config_.layers);
      }
      const bool is_of_kv = name.find(".self_attn.k_") != std::string::npos ||
                            name.find(".self_attn.v_") != std::string::npos;
      if (is_of_kv && config_.layer(layer).attention.layout.shared_kv) continue;
      reject("{}: it has the tensor {}, which a model of its config does not use", folder_, stored);
    }
  }

  std::string folder_;
  Config config_;
  SafetensorsReader reader_;
  std::map<std::string, std::string> unused_;  ///< Stored names, by their unwrapped ones.
  std::vector<std::string> stored_names_;      ///< By the parameters' indices.
  std::vector<HfDtype> narrow_dtypes_{HfDtype::kF16, HfDtype::kBf16};  ///< That all matrices have.
};

}  // namespace

bool is_hf_folder(const Path& folder) { return std::filesystem::exists(folder / kHfConfigName); }

std::vector<std::string> files_in_index(const Path& index) {
  const MappedFile file(index);
  std::set<std::string> names;
  read_json_object(file.text(), file.name(), [&](const ParsedJson& json) {
    for (const ParsedJson& name : json.at("weight_map")) {
      if (Path(name.get<std::string>()).has_parent_path())
        reject("{}: {} is not a file beside it", file.name(), excerpt(name));
      names.insert(name.get<std::string>());
    }
  });
  if (names.empty()) reject("{}: its weight_map names no file", file.name());
  return {names.begin(), names.end()};
}

WeightSource open_hf_model(const Path& folder, Context context) {
  const HfConfig file = read_hf_config(folder / kHfConfigName, context);
  const auto model = std::make_shared<StoredModel>(folder, file.config);
  return {model->config(), [model](const Parameter& parameter) { return model->read(parameter); },
          with_config_dtype(file.text, model->dtype()), model->dtype() == HfDtype::kBf16,
          model->others()};
}

std::vector<LazyTensor> hf_tensors(const WeightSource& weights,
                                   const std::optional<std::string>& prefix) {
  std::vector<LazyTensor> tensors;
  const auto read = std::make_shared<ParameterReader>(weights.read);
  for (const Parameter& parameter : ParameterTable(weights.config).parameters) {
    HfName name = hf_name(parameter, *weights.config.family);
    if (weights.config.multimodal && !name.prefix.empty())
      name.prefix = weights.config.family->hf.multimodal_body;
    tensors.push_back({prefix.value_or(name.prefix) + name.name, stored_shape(parameter, name),
                       [read, parameter, transpose = name.transposed] {
                         const Tensor tensor = (*read)(parameter);
                         return transpose ? transposed(with_dtype(tensor, DType::kF32)) : tensor;
                       }});
  }
  return tensors;
}

void write_hf_model(const WeightSource& weights, const std::optional<BoundaryTokens>& tokens,
                    const Path& folder, std::optional<HfDtype> dtype) {
  const auto if_in_vocab = [&](std::optional<int32_t> id) {
    return id && *id < weights.config.vocab ? Json(*id) : Json();
  };
  Json json = hf_config_json(weights.config, weights.hf_config, dtype);
  if (tokens) {
    const Json ids{{"bos_token_id", if_in_vocab(tokens->bos)},
                   {"eos_token_id", if_in_vocab(tokens->eos)}};
    json.update(ids);
    if (weights.config.multimodal) json[kTextConfig].update(ids);
  }
  std::vector<LazyTensor> tensors = hf_tensors(weights);
  for (const Parameter& parameter : ParameterTable(weights.config).parameters) {
    // The decay is an exponential of an exponential of A_log, so the published models keep it in
    // fp32.
    if (parameter.role != Role::kDecayRate)
      tensors[parameter.index].dtype = dtype.value_or(HfDtype::kF32);
  }
  make_folder(folder);
  write_safetensors(tensors, folder / kHfWeightsName, weights.others.tensors);
  for (const auto& [name, text] : weights.others.files) write_file(folder / name, text);
  // With sorted keys, a config that is read and written again has the same bytes.
  write_file(folder / kHfConfigName, to_lines(Json(ParsedJson(json))));
}

}  // namespace kiln
