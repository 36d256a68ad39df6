#include "formats/gguf/model.h"
#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include "core/host_tensor.h"
#include "system/log.h"

namespace kiln::gguf {
namespace {

std::string tensor_name(const Parameter& parameter, const Family& family) {
  const std::string block =
      parameter.layer == kNoLayer ? "" : fmt::format("blk.{}.", parameter.layer);
  return fmt::format("{}{}{}", block, family.name_of(parameter.part).gguf, parameter.suffix());
}

/// The file's tensors for a parameter: one, or the experts' gates and then their values. All have
/// one shape.
struct Pieces {
  std::vector<std::string> names;
  Shape shape;
};

Pieces pieces_of(const Parameter& parameter, const Family& family) {
  const std::string name = tensor_name(parameter, family);
  const Shape& own = parameter.shape;
  if (parameter.part == "shared_gate") return {{name}, {own.size()}};
  if (parameter.experts == 0) return {{name}, own};
  const Shape stack =
      parameter.is_bias() ? own : Shape{parameter.experts, own[0] / parameter.experts, own[1]};
  if (parameter.part != "experts_up" || family.gguf.fuses_experts) return {{name}, stack};
  const auto half = [&](const char* matrix) {
    return fmt::format("blk.{}.ffn_{}_exps{}", parameter.layer, matrix, parameter.suffix());
  };
  return {{half("gate"), half("up")}, stack.with(1, stack[1] / 2)};
}

/// Copies between a stack and the piece that has each expert's first half, or its second.
void copy_half(const Tensor& stack, const Tensor& piece, int64_t half, bool to_file) {
  const int64_t experts = piece.shape()[0];
  const Tensor halves = stack.reshape({2 * experts, piece.size() / experts});
  for (int64_t expert = 0; expert < experts; ++expert) {
    const Tensor own = halves.slice(2 * expert + half, 1);
    to_file ? convert_on_host(own, piece.slice(expert, 1))
            : convert_on_host(piece.slice(expert, 1), own);
  }
}

Tensor piece_of(const Tensor& whole, const Pieces& pieces, int64_t index) {
  if (pieces.names.size() == 1) return whole;
  Tensor piece = host_tensor(pieces.shape, whole.dtype());
  copy_half(whole, piece, index, true);
  return piece;
}

Tensor read_whole(const Reader& file, const Parameter& parameter, const Pieces& pieces) {
  if (pieces.names.size() == 1)
    return file.read(pieces.names[0], pieces.shape).reshape(parameter.shape);
  Tensor whole = host_tensor(parameter.shape);
  for (const int64_t half : {0, 1})
    copy_half(whole, file.read(pieces.names[half], pieces.shape), half, false);
  return whole;
}

/// Gives the row of the file that holds one of kiln's rows.
using RowOrder = std::function<int64_t(int64_t row)>;

/// For some families llama.cpp rotates neighbouring elements, where kiln pairs i with i + head_size
/// / 2. So each head of Q and K has its row i at 2i, and its row i + head_size / 2 at 2i + 1.
RowOrder interleaved(int64_t head_size) {
  return [head_size, half = head_size / 2](int64_t row) {
    const int64_t within = row % head_size;
    return row - within + 2 * (within % half) + within / half;
  };
}

/// llama.cpp repeats DeltaNet's key heads as a whole, so the j-th value head of key head k stands
/// at j · key_heads + k. The value heads take `size` rows each, from the row `first` on.
RowOrder by_key_head(const DeltaShape& s, int64_t first, int64_t size) {
  return [=](int64_t row) {
    if (row < first) return row;
    const int64_t head = (row - first) / size;
    return row + (head % s.group() * s.key_heads + head / s.group() - head) * size;
  };
}

/// Empty if the file has kiln's order. For "delta_out" it is the order of the columns.
RowOrder order_of(const Parameter& parameter, const Config& config) {
  const std::string& part = parameter.part;
  const DeltaShape& s = config.delta;
  if (config.family->gguf.interleaved_rope && (part == "q" || part == "k"))
    return interleaved(config.head_size);
  if (part == "delta_qkv" || part == "delta_conv")
    return by_key_head(s, 2 * s.key_width(), s.value_size);
  if (part == "delta_z" || part == "delta_out") return by_key_head(s, 0, s.value_size);
  if (part == "delta_b" || part == "delta_a" || part == "a_log" || part == "dt_bias")
    return by_key_head(s, 0, 1);
  return {};
}

Tensor permuted(Tensor tensor, const Parameter& parameter, const Config& config, bool to_file) {
  const RowOrder order = order_of(parameter, config);
  if (!order) return tensor;
  const bool by_columns = parameter.part == "delta_out";
  if (by_columns) tensor = transposed(with_dtype(tensor, DType::kF32));
  const Tensor result = host_tensor(tensor.shape(), tensor.dtype());
  for (int64_t row = 0; row < tensor.shape()[0]; ++row)
    convert_on_host(tensor.slice(to_file ? row : order(row), 1),
                    result.slice(to_file ? order(row) : row, 1));
  return by_columns ? transposed(result) : result;
}

/// The file has each norm's whole scale, and −exp(A_log).
Tensor converted(const Tensor& tensor, const Parameter& parameter, const Config& config,
                 bool to_file) {
  if (parameter.role == Role::kNormOffset) return plus(tensor, to_file ? 1 : -1);
  if (parameter.role != Role::kDecayRate) return permuted(tensor, parameter, config, to_file);
  Tensor rates = permuted(with_dtype(tensor, DType::kF32), parameter, config, to_file);
  for (float& rate : elements<float>(rates)) rate = to_file ? -std::exp(rate) : std::log(-rate);
  return rates;
}

/// Q4_K_M spends more bits where errors cost most: on the head, and on the values and the MLP's
/// output in the first and the last eighth of the layers and in every third one between.
Dtype mixed_dtype(const Parameter& parameter, const Config& config) {
  const std::string& part = parameter.part;
  if (part == "router" || part == "shared_gate" || part == "delta_a" || part == "delta_b")
    return Dtype::kF16;
  const int64_t eighth = config.layers / 8;
  const int64_t layer = parameter.layer;
  const bool is_sensitive_layer =
      layer < eighth || layer >= 7 * config.layers / 8 || (layer - eighth) % 3 == 2;
  const bool is_sensitive_part =
      part == "v" || part == "qkv" || part == "down" || part == "experts_down";
  const bool is_head = parameter.role == Role::kHead || (config.tied && parameter.module == "wte");
  const bool is_wide = is_head || (is_sensitive_layer && is_sensitive_part);
  if (parameter.shape[1] % block_size(Dtype::kQ4K) == 0) return is_wide ? Dtype::kQ6K : Dtype::kQ4K;
  notice_once("matrices whose rows are no multiple of 256 long are stored in 5 or 8 bits");
  return is_wide ? Dtype::kQ8 : Dtype::kQ5;
}

Dtype dtype_for(const Parameter& parameter, const Config& config, Dtype wanted) {
  if (Layout::region_of(parameter) == Layout::kVectors || parameter.part == "wpe")
    return Dtype::kF32;
  if (wanted == Dtype::kQ4K) wanted = mixed_dtype(parameter, config);
  if (parameter.shape[1] % block_size(wanted) == 0) return wanted;
  notice_once(fmt::format("matrices whose rows are no multiple of {} long are stored in f16",
                          block_size(wanted)));
  return Dtype::kF16;
}

/// By how much the scaling slows each pair down. A pair that stands still has a huge divisor.
Tensor rope_divisors(const Config& config) {
  const RopeConfig& rope = config.rope;
  const int64_t size = global_head_size(config);
  const std::vector<float> plain = rope_frequencies({.theta = rope.theta}, rope.turned(size));
  const std::vector<float> scaled = rope_frequencies(rope, size);
  Tensor divisors = host_tensor({std::ssize(plain)});
  std::ranges::transform(plain, scaled, divisors.as<float>(),
                         [](float fast, float slow) { return slow > 0 ? fast / slow : 1e30F; });
  return divisors;
}

}  // namespace

std::vector<TensorToWrite> tensors_of(const WeightSource& weights, Dtype dtype) {
  const Config& config = weights.config;
  std::vector<TensorToWrite> tensors;
  const auto add_divisors = [&](const char* name) {
    const Tensor divisors = rope_divisors(config);
    tensors.push_back(
        {name, divisors.shape(), Dtype::kF32, [divisors] { return Tensor(divisors); }});
  };
  // Where the heads differ between layers, llama.cpp always asks for divisors.
  if (config.rope.scaling == RopeScaling::kLlama3 ||
      config.rope.scaling == RopeScaling::kProportional || config.global_head_size > 0)
    add_divisors(kRopeDivisors);
  // The file's context is the original one, so the divisors for a longer one are never used.
  if (config.rope.scaling == RopeScaling::kLongRope)
    std::ranges::for_each(kLongRopeDivisors, add_divisors);
  for (const Parameter& parameter : ParameterTable(config).parameters) {
    const Pieces pieces = pieces_of(parameter, *config.family);
    for (int64_t index = 0; index < std::ssize(pieces.names); ++index) {
      tensors.push_back({pieces.names[index], pieces.shape, dtype_for(parameter, config, dtype),
                         [&weights, parameter, pieces, index] {
                           return piece_of(
                               converted(weights.read(parameter), parameter, weights.config, true),
                               pieces, index);
                         }});
    }
  }
  return tensors;
}

std::vector<TensorToWrite> adapter_tensors_of(const WeightSource& weights, Dtype dtype) {
  std::vector<TensorToWrite> tensors;
  for (const Parameter& parameter : ParameterTable(weights.config).parameters) {
    if (!parameter.is_adapter()) continue;
    const bool is_a = parameter.role == Role::kLoraA;
    Parameter matrix = parameter;
    matrix.role = Role::kMatrix;
    const Pieces pieces = pieces_of(matrix, *weights.config.family);
    // B has a matrix's rows, and A its columns. So the two halves of a stack share one A.
    const bool is_shared = is_a && pieces.names.size() > 1;
    const bool is_permuted = is_a == (parameter.part == "delta_out");
    for (int64_t index = 0; index < std::ssize(pieces.names); ++index) {
      const auto read = [=, &weights] {
        const Tensor own = weights.read(parameter);
        if (is_shared) return Tensor(own);
        return piece_of(is_permuted ? permuted(own, parameter, weights.config, true) : own, pieces,
                        index);
      };
      tensors.push_back({pieces.names[index] + (is_a ? ".lora_a" : ".lora_b"),
                         is_shared ? pieces.shape.with(1, weights.config.lora.rank) : pieces.shape,
                         dtype, read});
    }
  }
  return tensors;
}

WeightSource open_model(const Reader& file) {
  const Config config = stored_config(file);
  return {config, [&file, config](const Parameter& parameter) {
            const Tensor stored = read_whole(file, parameter, pieces_of(parameter, *config.family));
            return converted(stored, parameter, config, false);
          }};
}

}  // namespace kiln::gguf
