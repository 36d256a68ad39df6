#include "lab/cases.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/host_tensor.h"
#include "lab/verify.h"
#include "model/weights.h"

namespace kiln::lab {
namespace {

enum class Tokens : uint8_t { kUniform, kText, kRepeated };

constexpr StepClock kClock{.seed = 1, .step = 3, .learning_rate = 0.01F};

/// Makes a case's tensors on the device.
class Maker {
 public:
  Maker(Executor& executor, const CaseShape& shape) : executor_(executor), s_(shape) {}

  [[nodiscard]] Tensor blank(const Shape& shape, std::optional<DType> dtype = {}) const {
    return executor_.allocate(shape, dtype.value_or(s_.dtype));
  }

  /// A large tensor repeats its first values, with a prime period so that no two rows are alike.
  Tensor normal(const Shape& shape, float deviation = 1, float mean = 0,
                std::optional<DType> dtype = {}) {
    constexpr int64_t kPeriod = 1000003;
    Tensor tensor = blank(shape, dtype);
    const Tensor all = tensor.flat();
    const Tensor first = host_tensor({std::min(kPeriod, all.size())});
    fill_normal(first.as<float>(), first.size(), deviation, next_random());
    for (float& value : elements<float>(first)) value += mean;
    executor_.backend().upload(first, all.slice(0, first.size()));
    for (int64_t done = first.size(); done < all.size(); done *= 2) {
      const int64_t count = std::min(done, all.size() - done);
      executor_.backend().copy(all.slice(0, count), all.slice(done, count));
    }
    return tensor;
  }

  /// `width` is in multiples of C.
  [[nodiscard]] Shape activation(int64_t width = 1) const {
    return {s_.batch, s_.seq, width * s_.channels};
  }
  Tensor matrix(int64_t outputs, int64_t inputs) {
    const int64_t cols = inputs * s_.channels;
    return normal({outputs * s_.channels, cols}, 1 / std::sqrt(static_cast<float>(cols)));
  }
  Tensor head_matrix() {
    return normal({padded_vocab(), s_.channels}, 1 / std::sqrt(static_cast<float>(s_.channels)));
  }
  Tensor gradient(const Shape& shape) { return normal(shape, 1, 0, s_.grad_dtype); }
  [[nodiscard]] Tensor per_row() const { return blank({s_.batch * s_.seq}, DType::kF32); }
  [[nodiscard]] int64_t padded_vocab() const { return round_up(s_.vocab, 128); }
  /// Those of one chunk of the head.
  [[nodiscard]] int64_t head_rows() const {
    return head_chunk_rows(s_.batch * s_.seq, padded_vocab());
  }

  Tensor tokens(Tokens kind) {
    const Random random = next_random();
    const Tensor host = random_tokens({s_.batch, s_.seq}, s_.vocab, random);
    const std::span<int32_t> ids = elements<int32_t>(host);
    for (std::size_t i = 0; i < ids.size() && kind != Tokens::kUniform; ++i) {
      if (kind == Tokens::kRepeated) {
        ids[i] = ids[0];
      } else if (s_.text != nullptr) {
        s_.text->read(static_cast<int64_t>(i) % s_.text->size(), ids.subspan(i, 1));
      } else {
        ids[i] = static_cast<int32_t>(std::pow(s_.vocab + 1, random.uniform(i))) - 1;
      }
    }
    return upload(host);
  }

  /// The last is unscored, if there are several.
  Tensor targets(int64_t rows) {
    const Tensor host = random_tokens({rows}, s_.vocab, next_random());
    if (rows > 1) elements<int32_t>(host).back() = kNoTarget;
    return upload(host);
  }

  /// Whole numbers that fall from `highest` to no less than 0.
  [[nodiscard]] Tensor counts(int64_t size, int64_t highest) const {
    const Tensor host = host_tensor({size}, DType::kI32);
    for (int32_t& count : elements<int32_t>(host))
      count = static_cast<int32_t>(std::max<int64_t>(highest--, 0));
    return upload(host);
  }

  Tensor uniform(const Shape& shape) {
    const Random random = next_random();
    const Tensor host = host_tensor(shape);
    uint64_t index = 0;
    for (float& value : elements<float>(host)) value = random.uniform_float(index++);
    return upload(host);
  }

  /// With random numbers of its own.
  Maker with_shape(const CaseShape& shape) {
    Maker other(executor_, shape);
    other.site_ = next_random().bits(0);
    return other;
  }

  [[nodiscard]] Tensor upload(const Tensor& host) const {
    Tensor tensor = blank(host.shape(), host.dtype());
    executor_.backend().upload(host, tensor);
    return tensor;
  }

  template <class TypedOp>
  TypedOp ran(const TypedOp& op) {
    executor_.run(op);
    return op;
  }

  [[nodiscard]] Tensor scale(float factor) const {
    const Tensor host = host_tensor({1, kScaleFloats});
    *static_cast<Fp8Scale*>(host.data()) = {1 / factor, factor};
    return upload(host);
  }

  /// Its factor keeps a case's values within the range of E4M3.
  Fp8Tensor cast(const Shape& shape, DType format) {
    return {blank(shape, format), blank({shape[-1], shape.size() / shape[-1]}, format), scale(4),
            normal({1}, 0, 0.5F, DType::kF32)};
  }

  /// Its result has a deviation of about 1.
  Fp8Product product(const Shape& a, int64_t outputs, DType format) {
    const float deviation = 256 / std::sqrt(static_cast<float>(std::max<int64_t>(a[-1], 16)));
    return {normal(a, 16, 0, format), scale(16),
            normal({outputs, a[-1]}, deviation, 0, DType::kE4M3), scale(256)};
  }

  [[nodiscard]] int64_t parameter_count() const {
    return Weights::flat_size({s_.layers, s_.heads, s_.channels, s_.seq, s_.vocab});
  }

 private:
  Random next_random() { return {0, Purpose::kLab, 0, site_++}; }

  Executor& executor_;
  const CaseShape& s_;
  uint64_t site_ = 0;
};

using S = const CaseShape&;

Embedding encoder(Maker& m, S s) {
  return {m.tokens(Tokens::kText), m.normal({m.padded_vocab(), s.channels}),
          m.normal({s.seq, s.channels}), m.blank(m.activation())};
}

template <Tokens Kind = Tokens::kText>
SortTokens sort_tokens(Maker& m, S s) {
  return {m.tokens(Kind), m.blank({2, s.batch * s.seq}, DType::kI32), s.vocab};
}

/// The scatter variants need fp32 gradients, so the cases that compare variants have those.
template <Tokens Kind, bool Fp32Gradients>
EmbeddingBackward encoder_backward(Maker& m, S s) {
  const SortTokens sort = m.ran(sort_tokens<Kind>(m, s));
  const DType dtype = Fp32Gradients ? DType::kF32 : s.grad_dtype;
  const int64_t context = s.seq + s.seq % 2;  // At an odd length, one position goes unused.
  return {sort.tokens,
          sort.sorted,
          m.normal(m.activation()),
          m.normal({m.padded_vocab(), s.channels}, 1, 0, dtype),
          m.normal({context, s.channels}, 1, 0, dtype),
          s.accumulate};
}

template <bool WithBranch>
LayerNorm add_norm(Maker& m, S s) {
  return {m.normal(m.activation(), 2, 1),
          WithBranch ? m.normal(m.activation()) : Tensor(),
          m.normal({s.channels}, 0.2F, 1, DType::kF32),
          m.normal({s.channels}, 1, 0, DType::kF32),
          WithBranch ? m.blank(m.activation()) : Tensor(),
          m.blank(m.activation()),
          m.per_row(),
          m.per_row()};
}

template <bool InBlock>
LayerNormBackward add_norm_backward(Maker& m, S s) {
  const LayerNorm forward = m.ran(add_norm<false>(m, s));
  return {m.normal(m.activation()),
          InBlock ? m.normal(m.activation()) : Tensor(),
          forward.x,
          forward.mean,
          forward.rstd,
          forward.weight,
          m.blank(m.activation()),
          m.gradient({s.channels}),
          m.gradient({s.channels}),
          InBlock ? m.gradient({s.channels}) : Tensor(),
          s.accumulate};
}

template <int Outputs, int Inputs>
Matmul linear(Maker& m, S s) {
  return {m.normal(m.activation(Inputs)), m.matrix(Outputs, Inputs),
          m.normal({Outputs * s.channels}), m.blank(m.activation(Outputs))};
}

template <int Outputs, int Inputs>
MatmulInputGrad input_grad(Maker& m, S /*s*/) {
  return {m.normal(m.activation(Outputs)), m.matrix(Outputs, Inputs),
          m.blank(m.activation(Inputs))};
}

template <int Outputs, int Inputs>
MatmulWeightGrad weight_grad(Maker& m, S s) {
  return {m.normal(m.activation(Outputs)), m.normal(m.activation(Inputs)),
          m.gradient({Outputs * s.channels, Inputs * s.channels}), s.accumulate};
}

BiasGrad bias_grad(Maker& m, S s) {
  return {m.normal(m.activation(4)), m.gradient({4 * s.channels}), s.accumulate};
}

Gelu gelu(Maker& m, S /*s*/) { return {m.normal(m.activation(4), 2), m.blank(m.activation(4))}; }

GeluBackward gelu_backward(Maker& m, S /*s*/) {
  return {m.normal(m.activation(4)), m.normal(m.activation(4), 2), m.blank(m.activation(4))};
}

MatmulGelu linear_gelu(Maker& m, S s) {
  const Matmul up = linear<4, 1>(m, s);
  return {up.x, up.weight, up.bias, up.y, m.blank(m.activation(4))};
}

MatmulGeluBackward linear_gelu_backward(Maker& m, S s) {
  const MatmulInputGrad down = input_grad<1, 4>(m, s);
  return {
      down.dy,     down.weight, m.normal(m.activation(4), 2), down.dx, m.gradient({4 * s.channels}),
      s.accumulate};
}

template <bool Training>
Attention attention(Maker& m, S s) {
  return {m.normal(m.activation(3)), m.blank(m.activation()),
          Training ? m.blank({s.batch, s.heads, s.seq}, DType::kF32) : Tensor(), s.heads};
}

AttentionBackward attention_backward(Maker& m, S s) {
  const Attention forward = m.ran(attention<true>(m, s));
  return {
      m.normal(m.activation()),     forward.qkv, forward.y, forward.lse, m.blank(m.activation(3)),
      m.gradient({3 * s.channels}), s.heads,     {},        s.accumulate};
}

template <bool WithGradient>
CrossEntropy classifier(Maker& m, S s) {
  const int64_t rows = m.head_rows();
  return {m.normal({rows, m.padded_vocab()}, 3), m.targets(rows), m.blank({rows}, DType::kF32),
          s.vocab, WithGradient ? 0.5F : 0};
}

HeadLoss head(Maker& m, S s) {
  const int64_t rows = m.head_rows();
  return {m.normal({rows, s.channels}),
          m.head_matrix(),
          m.targets(rows),
          m.blank({rows}, DType::kF32),
          m.blank({rows, s.channels}),
          m.gradient({m.padded_vocab(), s.channels}),
          s.vocab,
          0.5F,
          s.accumulate};
}

Dropout dropout(Maker& m, S /*s*/) {
  return {m.normal(m.activation()), m.blank(m.activation()), {0.1F, &kClock, 1}};
}

Convert convert(Maker& m, S s) {
  const Shape wte{m.padded_vocab(), s.channels};
  return {m.normal(wte, 1, 0, DType::kF32), m.blank(wte)};
}

GlobalNorm global_norm(Maker& m, S /*s*/) {
  return {m.gradient({m.parameter_count()}), m.blank({1}, DType::kF32)};
}

AdamW adamw(Maker& m, S s) {
  const Shape flat{m.parameter_count()};
  const Tensor decays = host_tensor({flat.size() / kParameterGranule}, DType::kU8);
  for (int64_t i = 0; i < decays.size(); i += 2) decays.as<uint8_t>()[i] = 1;
  return {m.gradient(flat),
          m.normal({1}, 0, 2, DType::kF32),
          m.upload(decays),
          m.normal(flat, 1, 0, DType::kF32),
          m.normal(flat, 0.1F, 1, DType::kF32),
          m.normal(flat, 0.02F, 0, DType::kF32),
          s.dtype == DType::kBF16 ? m.blank(flat) : Tensor(),
          {},
          &kClock};
}

/// The weights are small beside the update, so that a wrong update shows.
template <int Outputs, int Inputs>
Muon muon(Maker& m, S s) {
  const int64_t rows = Outputs * s.channels;
  const int64_t cols = Inputs * s.channels;
  const Shape layers{std::max<int64_t>(s.layers, 2), rows * cols + 2 * kParameterGranule};
  return {.grad = m.gradient(layers),
          .norm = m.normal({1}, 0, 2, DType::kF32),
          .m = m.normal(layers, 0.1F, 0, DType::kF32),
          .master = m.normal(layers, 0.001F, 0, DType::kF32),
          .rounded = s.dtype == DType::kBF16 ? m.normal(layers, 0.001F) : Tensor(),
          .offset = kParameterGranule,
          .rows = rows,
          .cols = cols,
          .shared = {.weight_decay = 30},
          .clock = &kClock};
}

Fp8Cast cast_gradient(Maker& m, S /*s*/) {
  return {m.normal(m.activation()), m.cast(m.activation(), DType::kE5M2)};
}

Fp8Cast cast_weight(Maker& m, S /*s*/) {
  const Tensor weight = m.matrix(4, 1);
  Fp8Tensor cast = m.cast(weight.shape(), DType::kE4M3);
  cast.interleaved = false;
  return {weight, cast};
}

template <int Outputs, int Inputs>
Fp8Matmul fp8_linear(Maker& m, S s) {
  return {m.product(m.activation(Inputs), Outputs * s.channels, DType::kE4M3),
          m.normal({Outputs * s.channels}), m.blank(m.activation(Outputs))};
}

Fp8Matmul fp8_input_grad(Maker& m, S s) {
  return {m.product(m.activation(3), s.channels, DType::kE5M2), {}, m.blank(m.activation())};
}

template <int Outputs, int Inputs>
Fp8Matmul fp8_weight_grad(Maker& m, S s) {
  return {m.product({Outputs * s.channels, s.batch * s.seq}, Inputs * s.channels, DType::kE5M2),
          {},
          m.gradient({Outputs * s.channels, Inputs * s.channels}),
          s.accumulate};
}

Fp8MatmulGelu fp8_linear_gelu(Maker& m, S s) {
  const Fp8Matmul up = fp8_linear<4, 1>(m, s);
  return {up.product, up.bias, up.y, m.cast(up.y.shape(), DType::kE4M3)};
}

Fp8MatmulGeluBackward fp8_linear_gelu_backward(Maker& m, S s) {
  return {m.product(m.activation(), 4 * s.channels, DType::kE5M2), m.normal(m.activation(4), 2),
          m.gradient({4 * s.channels}), m.cast(m.activation(4), DType::kE5M2), s.accumulate};
}

Fp8LayerNorm fp8_add_norm(Maker& m, S s) {
  LayerNorm plain = add_norm<true>(m, s);
  plain.y = {};
  return {plain, m.cast(m.activation(), DType::kE4M3)};
}

Fp8LayerNormBackward fp8_add_norm_backward(Maker& m, S s) {
  return {add_norm_backward<true>(m, s), m.cast(m.activation(), DType::kE5M2)};
}

Fp8AttentionBackward fp8_attention_backward(Maker& m, S s) {
  AttentionBackward plain = attention_backward(m, s);
  plain.dqkv = {};
  return {plain, m.cast(m.activation(3), DType::kE5M2)};
}

Fp8Rescale rescale(Maker& m, S s) {
  return {m.uniform({3, 24 * s.layers}), m.uniform({24 * s.layers, kScaleFloats}), 0.9F};
}

OutlierCheck screen(Maker& m, S s) {
  return {m.normal({s.batch, s.seq}, 1, 4, DType::kF32),
          m.normal({1}, 0, 2, DType::kF32),
          m.normal({2, kOutlierWindow}, 1, 1, DType::kF32),
          m.counts(1, kOutlierWindow + 5),
          m.blank({2}, DType::kF32),
          m.blank({1}, DType::kF32)};
}

// When decoding, B rows have one token each, at the end of T.
Embedding decode_encoder(Maker& m, S s) {
  const Embedding op = encoder(m, s);
  return {op.tokens.flat().slice(0, s.batch).reshape({s.batch, 1}), op.wte, op.wpe,
          m.blank({s.batch, 1, s.channels}), m.counts(s.batch, s.seq - 1)};
}

template <int Outputs, int Inputs>
DecodeMatmul decode_linear(Maker& m, S s) {
  return {m.normal({s.batch, 1, Inputs * s.channels}),
          {},
          {},
          {},
          m.matrix(Outputs, Inputs),
          m.normal({Outputs * s.channels}),
          {},
          m.blank({s.batch, 1, Outputs * s.channels})};
}

template <int Outputs, bool WithBranch, bool WithGelu>
DecodeMatmul decode_norm_linear(Maker& m, S s) {
  CaseShape token = s;
  token.seq = 1;
  Maker token_maker = m.with_shape(token);
  const LayerNorm norm = add_norm<WithBranch>(token_maker, token);
  const DecodeMatmul op = decode_linear<Outputs, 1>(m, s);
  return {norm.x,  norm.branch, norm.weight, norm.bias, op.weight,
          op.bias, norm.sum,    op.y,        WithGelu};
}

DecodeMatmul decode_head(Maker& m, S s) {
  DecodeMatmul op = decode_norm_linear<1, true, false>(m, s);
  op.weight = m.head_matrix();
  op.bias = {};
  op.y = m.blank({s.batch, 1, m.padded_vocab()}, DType::kF32);
  return op;
}

template <bool OnePrompt>
FillCache fill_cache(Maker& m, S s) {
  return {m.normal({OnePrompt ? 1 : s.batch, s.seq, 3 * s.channels}),
          m.normal({s.batch, s.seq + 1, 2 * s.channels})};
}

DecodeAttention decode_attention(Maker& m, S s) {
  return {m.normal({s.batch, 1, 3 * s.channels}), m.counts(s.batch, s.seq - 1),
          m.normal({s.batch, s.seq, 2 * s.channels}), m.blank({s.batch, 1, s.channels}), s.heads};
}

template <bool OneRow>
DecodeModel decode_model(Maker& m, S s) {
  const int64_t rows = OneRow ? 1 : s.batch;
  const auto norm = [&] {
    return Affine{m.normal({s.channels}, 0.2F, 1, DType::kF32),
                  m.normal({s.channels}, 0.2F, 0, DType::kF32)};
  };
  const auto linear = [&](int64_t outputs, int64_t inputs) {
    return Affine{m.matrix(outputs, inputs), m.normal({outputs * s.channels}, 0.2F)};
  };
  DecodeModel op{m.normal({rows, 1, s.channels}, 1, 0.5F),
                 m.counts(rows, s.seq - 1),
                 {},
                 {},
                 norm(),
                 m.head_matrix(),
                 m.blank({rows, 1, m.padded_vocab()}, DType::kF32),
                 s.heads};
  for (int64_t layer = 0; layer < std::max<int64_t>(s.layers, 2); ++layer) {
    op.blocks.push_back({norm(), linear(3, 1), linear(1, 1), norm(), linear(4, 1), linear(1, 4)});
    op.caches.push_back(m.normal({rows, s.seq, 2 * s.channels}));
  }
  return op;
}

template <bool Greedy>
Sample sample(Maker& m, S s) {
  constexpr int64_t kRing = 3;
  return {m.normal({s.batch, m.padded_vocab()}, 3, 0, DType::kF32),
          m.uniform({s.batch, kRing}),
          m.counts(s.batch, s.seq - 1),
          m.blank({s.batch}, DType::kI32),
          m.counts(s.batch * kRing, 0).reshape({s.batch, kRing}),
          s.vocab,
          Greedy ? Sampling{0} : Sampling{1.5F, 50, 0.9F}};
}

template <class TypedOp>
Case make_case(TypedOp (*make)(Maker&, S), std::string_view label = "",
               std::string_view kernel = TypedOp::kName) {
  return {TypedOp::kName, kernel, label, [make](Executor& executor, S shape) -> Op {
            Maker maker(executor, shape);
            return make(maker, shape);
          }};
}

}  // namespace

const std::vector<Case>& all_cases() {
  static const std::vector<Case> cases{
      make_case(encoder),
      make_case(decode_encoder, "decoding"),
      make_case(sort_tokens<>),
      make_case(encoder_backward<Tokens::kText, false>, "text"),
      make_case(encoder_backward<Tokens::kText, true>, "text, fp32 gradient"),
      make_case(encoder_backward<Tokens::kUniform, true>, "uniform, fp32 gradient"),
      make_case(encoder_backward<Tokens::kRepeated, true>, "repeated, fp32 gradient"),
      make_case(add_norm<false>),
      make_case(add_norm<true>, "with layernorm", "residual"),
      make_case(add_norm_backward<true>, "with residual"),
      make_case(add_norm_backward<false>, "alone"),
      make_case(linear<3, 1>, "qkv"),
      make_case(linear<1, 1>, "proj"),
      make_case(linear<1, 4>, "down"),
      make_case(input_grad<3, 1>, "qkv"),
      make_case(input_grad<1, 1>, "proj"),
      make_case(input_grad<4, 1>, "up"),
      make_case(weight_grad<3, 1>, "qkv"),
      make_case(weight_grad<1, 1>, "proj"),
      make_case(weight_grad<4, 1>, "up"),
      make_case(weight_grad<1, 4>, "down"),
      make_case(bias_grad),
      make_case(gelu),
      make_case(gelu_backward),
      make_case(linear_gelu),
      make_case(linear_gelu_backward),
      make_case(attention<true>, "training"),
      make_case(attention<false>, "inference"),
      make_case(attention_backward),
      make_case(classifier<true>, "with gradient"),
      make_case(classifier<false>, "loss only"),
      make_case(head),
      make_case(dropout),
      make_case(convert),
      make_case(global_norm),
      make_case(adamw),
      make_case(muon<3, 1>, "qkv"),
      make_case(muon<1, 4>, "down"),
      make_case(screen),
      make_case(cast_gradient, "gradient"),
      make_case(cast_weight, "weight"),
      make_case(fp8_linear<3, 1>, "qkv"),
      make_case(fp8_linear<1, 4>, "down"),
      make_case(fp8_input_grad, "qkv's input gradient"),
      make_case(fp8_weight_grad<1, 1>, "proj's weight gradient"),
      make_case(fp8_weight_grad<4, 1>, "up's weight gradient"),
      make_case(fp8_linear_gelu),
      make_case(fp8_linear_gelu_backward),
      make_case(fp8_add_norm),
      make_case(fp8_add_norm_backward),
      make_case(fp8_attention_backward),
      make_case(rescale),
      make_case(decode_norm_linear<3, false, false>, "first qkv"),
      make_case(decode_linear<1, 1>, "proj"),
      make_case(decode_norm_linear<4, true, true>, "up"),
      make_case(decode_linear<1, 4>, "down"),
      make_case(decode_head, "head"),
      make_case(fill_cache<true>, "one prompt"),
      make_case(fill_cache<false>, "each row"),
      make_case(decode_attention),
      make_case(decode_model<true>, "one row"),
      make_case(decode_model<false>, "each row"),
      make_case(sample<true>, "greedy"),
      make_case(sample<false>, "top-k and top-p"),
  };
  return cases;
}

std::vector<Case> cases_named(std::string_view kernel) {
  std::vector<Case> found;
  std::vector<std::string_view> known;
  for (const Case& candidate : all_cases()) {
    if (kernel.empty() || candidate.kernel == kernel) found.push_back(candidate);
    if (known.empty() || known.back() != candidate.kernel) known.push_back(candidate.kernel);
  }
  if (found.empty())
    reject("unknown kernel '{}'; the kernels are {}", kernel, fmt::join(known, ", "));
  return found;
}

}  // namespace kiln::lab
