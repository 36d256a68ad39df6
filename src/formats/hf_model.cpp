#include "formats/hf_model.h"

#include <set>

#include "core/host_tensor.h"
#include "core/parse.h"
#include "formats/hf_layout.h"
#include "formats/packed_weights.h"
#include "model/families/config_json.h"
#include "system/log.h"

namespace kiln {
namespace {

constexpr const char* kHeadName = "lm_head.weight";

Shape fp8_block_of(const HfConfig& file, const Path& folder) {
  constexpr const char* kField = "weight_block_size";
  const ConfigFields fields =
      ConfigFields(ParsedJson::parse(file.text), folder / kHfConfigName).object(kQuantization);
  if (!fields.has(kField)) return {128, 128};
  const ParsedJson& sizes = fields.json()[kField];
  if (!sizes.is_array() || sizes.size() != 2) fields.refuse(kField, "expected two numbers");
  return {whole_number(sizes[0], 1, INT32_MAX, fields.source(), kField),
          whole_number(sizes[1], 1, INT32_MAX, fields.source(), kField)};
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
  StoredModel(const Path& folder, const HfConfig& file)
      : folder_(folder),
        config_(file.config),
        reader_(weight_files(folder), fp8_block_of(file, folder)) {
    for (const std::string& name : reader_.names()) {
      if (const auto [other, is_new] = unused_.emplace(unwrapped_name(name), name); !is_new)
        reject("{}: {} and {} name the same tensor", folder_, other->second, name);
    }
    if (config_.tied) check_tying();
    for (const Parameter& parameter : ParameterTable(config_).parameters) {
      const Place& place = places_.emplace_back(take_place(parameter));
      for (const std::string& stored : place.tensors) {
        reader_.check(stored, place.shape);
        if (parameter.shape.rank() != 2 || parameter.is_used_in_fp32() ||
            parameter.role == Role::kRouter)
          continue;
        std::erase_if(narrow_dtypes_,
                      [&](HfDtype dtype) { return !reader_.is_stored_as(stored, dtype); });
      }
    }
    check_the_rest();
  }

  [[nodiscard]] const Config& config() const { return config_; }
  /// The dtype of all matrices, or fp32 if they differ.
  [[nodiscard]] HfDtype dtype() const {
    return narrow_dtypes_.empty() ? HfDtype::kF32 : narrow_dtypes_[0];
  }

  [[nodiscard]] Tensor read(const Parameter& parameter) const {
    const Place& place = places_.at(parameter.index);
    if (place.shape.size() == parameter.shape.size())
      return from_stored(reader_.read(place.tensors[0], place.shape), parameter, place.name);
    Tensor stack =
        host_tensor(parameter.shape, dtype() == HfDtype::kBf16 ? DType::kBF16 : DType::kF32);
    int64_t next = 0;
    for (const std::string& stored : place.tensors)
      convert_on_host(reader_.read(stored, place.shape),
                      stack.slice(place.shape[0] * next++, place.shape[0]));
    return stack;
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
  /// The stored tensors that make up a parameter, each of this shape. Only experts have several.
  struct Place {
    HfName name;
    std::vector<std::string> tensors;
    Shape shape;
  };

  /// A tensor that is missing keeps the name that it should have.
  Place take_place(const Parameter& parameter) {
    HfName name = hf_name(parameter, *config_.family);
    const auto take = [&](const std::string& wanted) {
      const auto found = unused_.extract(wanted);
      return found ? found.mapped() : name.prefix + wanted;
    };
    std::vector<std::string> separate = separate_names(parameter, name.name);
    if (!name.transposed && std::ranges::any_of(separate, [&](const std::string& one) {
          return unused_.contains(one);
        })) {
      std::ranges::transform(separate, separate.begin(), take);
      return {name, separate, parameter.shape.with(0, parameter.shape[0] / std::ssize(separate))};
    }
    const std::string stored = take(unused_.contains(name.name) ? name.name : name.published);
    // MXFP4's blocks run along the inputs.
    if (reader_.is_mxfp4(stored)) name.transposed = false;
    return {name, {stored}, stored_shape(parameter, name)};
  }

  void check_tying() {
    const auto head = unused_.find(kHeadName);
    if (head == unused_.end()) return;
    // Of two tied tensors, a writer may keep one, and some keep the head.
    const Parameter embedding = ParameterTable(config_).parameters.front();
    const auto [stored, was_missing] =
        unused_.emplace(hf_name(embedding, *config_.family).name, head->second);
    if (was_missing || reader_.files().are_equal(stored->second, head->second, embedding.shape))
      return;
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
  PackedWeights reader_;
  std::map<std::string, std::string> unused_;  ///< Stored names, by their unwrapped ones.
  std::vector<Place> places_;                  ///< By the parameters' indices.
  std::vector<HfDtype> narrow_dtypes_{HfDtype::kF16, HfDtype::kBf16};  ///< That all matrices have.
};

/// The parameters as the family's published files have them. Each is read once, when its turn
/// comes.
std::vector<LazyTensor> published_tensors(const WeightSource& weights, HfDtype dtype) {
  const Config& config = weights.config;
  const HfLayout& layout = config.family->hf;
  std::vector<LazyTensor> tensors;
  for (const Parameter& parameter : ParameterTable(config).parameters) {
    HfName name = hf_name(parameter, *config.family);
    if (config.multimodal && !name.prefix.empty()) name.prefix = layout.multimodal_body;
    const std::vector<std::string> separate = separate_names(parameter, name.prefix + name.name);
    if (separate.empty() || layout.experts != ExpertStorage::kSeparate) {
      // The decay is an exponential of an exponential of A_log, so the published models keep it in
      // fp32.
      tensors.push_back({name.prefix + name.published, stored_shape(parameter, name),
                         [&weights, parameter, name] {
                           return to_stored(weights.read(parameter), parameter, name);
                         },
                         parameter.role == Role::kDecayRate ? HfDtype::kF32 : dtype});
      continue;
    }
    const int64_t rows = parameter.shape[0] / std::ssize(separate);
    const auto stack = std::make_shared<Tensor>();
    for (int64_t first = 0; first < parameter.shape[0]; first += rows) {
      const auto make = [&weights, parameter, stack, first, rows] {
        if (!*stack) *stack = weights.read(parameter);
        return (first + rows == parameter.shape[0] ? std::exchange(*stack, {}) : *stack)
            .slice(first, rows);
      };
      tensors.push_back({separate[first / rows], parameter.shape.with(0, rows), make, dtype});
    }
  }
  return tensors;
}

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
  const auto model = std::make_shared<StoredModel>(folder, file);
  return {model->config(), [model](const Parameter& parameter) { return model->read(parameter); },
          with_config_dtype(file.text, model->dtype()), model->dtype() == HfDtype::kBf16,
          model->others()};
}

std::vector<LazyTensor> hf_tensors(const WeightSource& weights, const std::string& prefix) {
  std::vector<LazyTensor> tensors;
  for (const Parameter& parameter : ParameterTable(weights.config).parameters) {
    const HfName name = hf_name(parameter, *weights.config.family);
    tensors.push_back(
        {prefix + name.name, stored_shape(parameter, name), [read = weights.read, parameter, name] {
           return to_stored(read(parameter), parameter, name);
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
  make_folder(folder);
  write_safetensors(published_tensors(weights, dtype.value_or(HfDtype::kF32)),
                    folder / kHfWeightsName, weights.others.tensors);
  for (const auto& [name, text] : weights.others.files) write_file(folder / name, text);
  // With sorted keys, a config that is read and written again has the same bytes.
  write_file(folder / kHfConfigName, to_lines(Json(ParsedJson(json))));
}

}  // namespace kiln
