// The one harness: every case of the lab, on every variant and block size, against float64.

#include <fmt/core.h>

#include <cmath>
#include <map>
#include <numeric>

#include "core/parse.h"
#include "cpu/backend.h"
#include "cpu/quantized_matmul.h"
#include "float64_outputs.h"
#include "lab/kernel_bench.h"
#include "lab/reference.h"
#include "ops/adapter.h"
#include "ops/attention.h"
#include "ops/cross_entropy.h"
#include "ops/decode.h"
#include "ops/decode_experts.h"
#include "ops/delta_net.h"
#include "ops/dequantize.h"
#include "ops/embedding.h"
#include "ops/expert_matmul.h"
#include "ops/gelu.h"
#include "ops/logit_rules.h"
#include "ops/norm.h"
#include "ops/paged_attention.h"
#include "ops/qk_norm.h"
#include "ops/rope.h"
#include "ops/sample.h"
#include "ops/swiglu.h"
#include "support.h"
#include "tuned_variants.h"

namespace kiln::test {
namespace {

using lab::CaseShape;

/// Puts guard bytes around each tensor, and fills new ones with NaN.
class GuardedMemory final : public Allocator {
 public:
  /// If `misalign`, tensors start one element past a 16-byte boundary.
  GuardedMemory(Backend& backend, bool misalign) : backend_(backend), misalign_(misalign) {}

  Tensor allocate(const Shape& shape, DType dtype) override {
    const int64_t before = kGuard + (misalign_ ? size_of(dtype) : 0);
    const int64_t bytes = shape.size() * size_of(dtype);
    const Tensor all = backend_.allocate({before + bytes + kGuard}, DType::kU8);
    backend_.fill_bytes(all, kFill);
    backend_.synchronize();  // A kernel on another stream must not be overtaken by the fill.
    guards_.push_back(all.slice(0, before));
    guards_.push_back(all.slice(before + bytes, kGuard));
    return all.view(before, shape, dtype);
  }

  void expect_intact() {
    for (const Tensor& guard : guards_) {
      const Tensor host = backend_.download(guard);
      const std::span<uint8_t> bytes = elements<uint8_t>(host);
      EXPECT_EQ(std::count(bytes.begin(), bytes.end(), kFill), host.size())
          << "a guard was overwritten";
    }
  }

 private:
  static constexpr int64_t kGuard = 1024;
  static constexpr uint8_t kFill = 0xff;
  Backend& backend_;
  bool misalign_;
  std::vector<Tensor> guards_;
};

void check_variant(Backend& backend, const Op& op, const Op& before, const Values& expected,
                   const KernelChoice& choice) {
  SCOPED_TRACE(fmt::format("variant {}:{}", choice.variant, choice.block_size));
  lab::upload_outputs(backend, op, before, true);
  lab::poison_outputs(backend, op);
  GuardedMemory scratch(backend, false);
  Executor executor(backend, scratch, {{{std::string(op.name()), choice}}});
  executor.run(op);
  executor.join();
  expect_outputs(backend, op, expected, choice.variant);
  scratch.expect_intact();
}

/// Returns OP=VARIANT for each variant that took the op and comes before another that did. Had such
/// a variant declined, the op would still have been checked.
std::vector<std::string> check_all_variants(Backend& backend, const Op& op,
                                            bool block_sizes = false) {
  SCOPED_TRACE(describe(op));
  const Op before = lab::host_copy(backend, op);
  Values expected = values_of(backend, op);
  apply_in_float64(op, expected);
  std::vector<std::string> tuned;
  const Variant* previous = nullptr;
  for (const Variant& variant : backend.variants()) {
    if (variant.op != op.name()) continue;
    const lab::Fit fit = lab::probe(backend, variant, op);
    if (!fit.accepts) continue;
    // What a library takes depends on its version.
    if (previous != nullptr && previous->tier != Tier::kLibrary)
      tuned.push_back(fmt::format("{}={}", op.name(), previous->name));
    previous = &variant;
    check_variant(backend, op, before, expected, {std::string(variant.name)});
    for (const int size : lab::kBlockSizes) {
      if (block_sizes && fit.has_block_size) {
        check_variant(backend, op, before, expected, {std::string(variant.name), size});
      }
    }
  }
  EXPECT_NE(previous, nullptr) << "no variant takes this op";
  return tuned;
}

class EveryOp : public TargetTest {
 protected:
  struct Extras {
    std::vector<std::string_view> only{};
    bool misalign = false;
    bool block_sizes = false;
  };

  /// A tuned kernel that began to decline an edge case would drop out of its test unnoticed. So
  /// tuned_variants.h lists, for each test on Hopper, those that must take it, and how often.
  void TearDown() override {
    if (IsSkipped() || compute().dtype != DType::kBF16 || !runs_hopper_kernels()) return;
    const std::string test = testing::UnitTest::GetInstance()->current_test_info()->name();
    std::string found = test;
    for (const auto& [variant, count] : tuned_) found += fmt::format(" {}:{}", variant, count);
    const std::size_t before = kTunedVariants.find("\n" + test + " ");
    std::string_view rest =
        before == std::string_view::npos ? "" : kTunedVariants.substr(before + 1);
    EXPECT_EQ(tuned_.empty() ? "" : found, take_line(rest));
  }

  void check(CaseShape shape, const Extras& extras) {
    const Compute on = compute();
    shape.dtype = on.dtype;
    shape.grad_dtype = shape.accumulate ? DType::kF32 : on.dtype;
    shape.layers = 1;
    for (const lab::Case& which : lab::all_cases()) {
      const auto& only = extras.only;
      if (!only.empty() && std::count(only.begin(), only.end(), which.op) == 0) continue;
      // Inputs are made on aligned memory and then moved, since scratch is never misaligned.
      Executor maker(*on.backend, *on.backend);
      Op op = which.make(maker, shape);
      GuardedMemory memory(*on.backend, extras.misalign);
      for (const Operand& operand : op.operands()) {
        const Tensor guarded = memory.allocate(operand.tensor->shape(), operand.tensor->dtype());
        on.backend->copy(*operand.tensor, guarded);
        *operand.tensor = guarded;
      }
      for (const std::string& variant : check_all_variants(*on.backend, op, extras.block_sizes))
        ++tuned_[variant];
      memory.expect_intact();
    }
  }

  template <class TypedOp>
  static TypedOp make(CaseShape shape) {
    const Compute on = compute();
    shape.dtype = shape.grad_dtype = on.dtype;
    Executor maker(*on.backend, *on.backend);
    const Op op = lab::cases_named(TypedOp::kName).front().make(maker, shape);
    return op.get<TypedOp>();
  }

 private:
  std::map<std::string, int> tuned_;
};

TEST_P(EveryOp, AtEveryBlockSize) { check({2, 192, 128, 2, 1000}, {.block_sizes = true}); }
TEST_P(EveryOp, Accumulates) {
  check({.batch = 3, .seq = 100, .channels = 64, .heads = 1, .vocab = 331, .accumulate = true}, {});
}
TEST_P(EveryOp, OddShape) { check({3, 37, 60, 4, 331}, {}); }
TEST_P(EveryOp, OddWidth) { check({2, 5, 21, 3, 131}, {}); }
TEST_P(EveryOp, OneToken) { check({1, 1, 128, 2, 331}, {}); }
TEST_P(EveryOp, Misaligned) { check({2, 37, 64, 1, 331}, {.misalign = true}); }

TEST_P(EveryOp, WideRows) {
  for (const int64_t channels : {1600, 2880, 4096, 8200}) {
    check({2, 9, channels, 1, 131}, {{LayerNorm::kName, LayerNormBackward::kName, Embedding::kName,
                                      EmbeddingBackward::kName}});
  }
}

TEST_P(EveryOp, OddRowsWithHeadsOf128) {
  check({2, 201, 256, 2, 1}, {{Attention::kName, AttentionBackward::kName}});
}

TEST_P(EveryOp, ManyRows) {
  check({9, 1000, 16, 1, 131}, {{LayerNormBackward::kName, EmbeddingBackward::kName}});
}

TEST_P(EveryOp, Fp8WithPartTilesAndManyTiles) {
  const Extras casts{{Fp8Cast::kName, Fp8Matmul::kName, Fp8MatmulGelu::kName,
                      Fp8MatmulGeluBackward::kName, Fp8LayerNorm::kName,
                      Fp8LayerNormBackward::kName}};
  check({1, 80, 48, 1, 1}, casts);
  check({1, 80, 48, 1, 331}, {{Fp8HeadLoss::kName}});
  check({1, 48, 1600, 1, 1}, {{Fp8LayerNorm::kName, Fp8LayerNormBackward::kName}});
  if (compute().dtype != DType::kBF16) return;
  check({41, 1008, 64, 1, 1}, casts);
  check({24, 320, 320, 5, 1}, {{Fp8AttentionBackward::kName}});
}

TEST_P(EveryOp, SwigluWithPartTilesAndSeveralBands) {
  const Extras fused{{MatmulSwiglu::kName, MatmulSwigluBackward::kName, Fp8MatmulSwiglu::kName,
                      Fp8MatmulSwigluBackward::kName}};
  check({.batch = 1, .seq = 80, .channels = 48, .heads = 1, .mlp = 64}, fused);
  if (compute().dtype != DType::kBF16) return;
  check({.batch = 13, .seq = 1008, .channels = 64, .heads = 1, .mlp = 640}, fused);
  // Nine tiles across, each of whose weights take 3 MiB, make two bands.
  check({.batch = 1, .seq = 1792, .channels = 8192, .heads = 1, .mlp = 832},
        {{MatmulSwiglu::kName}});
}

TEST_P(EveryOp, AdaptersWithOddRowsAndManyTiles) {
  const Extras matmuls{{AdaptedMatmul::kName, Fp8AdaptedMatmul::kName}};
  const Extras backward{{AdapterForward::kName, AdapterBackward::kName}};
  check({.batch = 1, .seq = 75, .channels = 48, .heads = 1, .mlp = 80}, matmuls);
  check({.batch = 1, .seq = 75, .channels = 200, .heads = 1, .mlp = 520}, backward);
  if (compute().dtype != DType::kBF16) return;
  // Each block gets two tiles, of more stages than the last tile has stores.
  check({.batch = 11, .seq = 1001, .channels = 336, .heads = 1, .head_size = 112, .mlp = 336},
        matmuls);
  // Each band has more rounds than its ring has stages.
  check({.batch = 9, .seq = 1001, .channels = 8, .heads = 1, .head_size = 192, .mlp = 520},
        backward);
}

TEST_P(EveryOp, DecodingWideAndManyRows) {
  check({1, 1, 1600, 1, 5000}, {{DecodeMatmul::kName}});
  check({8, 1, 768, 1, 131}, {{DecodeMatmul::kName}});
  check({9, 1, 64, 1, 131}, {{DecodeMatmul::kName}});
  // Inputs so long that the weights' ring has only two stages, or needs a whole multiprocessor.
  for (const int64_t mlp : {4096, 6400}) {
    check({.batch = 8, .seq = 1, .channels = 64, .heads = 1, .vocab = 131, .mlp = mlp},
          {{DecodeMatmul::kName}});
  }
  check({1, 60000, 8, 1, 1}, {{DecodeAttention::kName}});
  check({2, 33, 264, 1, 1}, {{DecodeAttention::kName, PagedAttention::kName}});
  check({3, 258, 128, 2, 1}, {{DecodeAttention::kName, PagedAttention::kName}});
  check({.batch = 2,
         .seq = 1,
         .channels = 4096,
         .heads = 1,
         .vocab = 131,
         .head_size = 64,
         .mlp = 333},
        {{DecodeMatmul::kName}});
  // Sequences long enough to split, and more query heads than one block takes.
  const Extras paged{{PagedAttention::kName, PagedDecodeAttention::kName}};
  check({3, 1700, 256, 2, 1}, paged);
  check({.batch = 2, .seq = 600, .channels = 704, .heads = 11, .kv_heads = 1}, paged);
  if (compute().dtype != DType::kBF16) return;
  // More blocks than the card has multiprocessors.
  for (const int64_t channels : {256, 512})
    check({41, 150, channels, 4, 1}, {{PagedDecodeAttention::kName}});
  check({.batch = 70, .seq = 90, .channels = 704, .heads = 11, .kv_heads = 1},
        {{PagedDecodeAttention::kName}});
}

TEST_P(EveryOp, DecodingWideBatches) {
  const Extras matmul{{DecodeMatmul::kName}};
  check({.batch = 37, .seq = 1, .channels = 192, .heads = 3, .vocab = 131, .mlp = 1216}, matmul);
  if (compute().dtype != DType::kBF16) return;
  // The larger matrices take groups of 32 rows, and each of their blocks several rounds of tiles.
  check({.batch = 40,
         .seq = 1,
         .channels = 1088,
         .heads = 1,
         .vocab = 131,
         .head_size = 64,
         .mlp = 5120},
        matmul);
  check({.batch = 150, .seq = 1, .channels = 64, .heads = 1, .vocab = 131, .mlp = 1024}, matmul);
}

TEST_P(EveryOp, DecodingAModelAtTheWidthsOfGpt2) {
  check({1, 600, 768, 12, 50257}, {{DecodeModel::kName}});
  if (compute().dtype != DType::kBF16) return;
  check({1, 256, 1024, 16, 331}, {{DecodeModel::kName}});
  check({1, 257, 1600, 25, 331}, {{DecodeModel::kName}});
  check({8, 260, 768, 12, 9000}, {{DecodeModel::kName}});
  check({5, 3, 1024, 16, 331}, {{DecodeModel::kName}});
}

TEST_P(EveryOp, DecodingEndsOnValuesWithAllBitsSet) {
  Backend& backend = *compute().backend;
  const auto op = make<DecodeModel>({1, 5, 64, 1, 131});
  for (const Tensor& tensor : {op.x, op.stages[0].layer.bias}) backend.fill_bytes(tensor, 0xff);
  Executor(backend, backend).run(op);
  const Tensor logits = backend.download(op.logits);
  EXPECT_TRUE(std::ranges::all_of(elements<float>(logits), [](float x) { return std::isnan(x); }));
}

TEST_P(EveryOp, LongAttentionAndOtherHeadSizes) {
  const Extras attention{{Attention::kName, AttentionBackward::kName, DecodeAttention::kName,
                          Rope::kName, QkNorm::kName, QkNormBackward::kName}};
  check({compute().dtype == DType::kBF16 ? 5 : 1, 700, 320, 5, 1}, attention);
  check({1, 260, 128, 1, 1}, attention);
  // More jobs than a GPU has multiprocessors.
  if (compute().dtype == DType::kBF16)
    check({.batch = 20, .seq = 450, .channels = 512, .heads = 4, .kv_heads = 2}, attention);
  check({2, 130, 192, 2, 1}, attention);
  check({1, 70, 150, 1, 1}, attention);
  check({2, 130, 512, 2, 1}, attention);
}

TEST_P(EveryOp, HeadsOf256And512) {
  const Extras attention{
      {Attention::kName, AttentionBackward::kName, QkNorm::kName, QkNormBackward::kName}};
  const Extras paged{{PagedAttention::kName, PagedDecodeAttention::kName}};
  const bool is_bf16 = compute().dtype == DType::kBF16;
  for (const int64_t size : {256, 512}) {
    check({.batch = is_bf16 ? 2 : 1,
           .seq = is_bf16 ? 331 : 70,
           .channels = 4 * size,
           .heads = 4,
           .kv_heads = 2},
          attention);
    check({1, 1, size, 1, 1}, attention);
    check({.batch = 3, .seq = 700, .channels = 8 * size, .heads = 8, .kv_heads = 2}, paged);
  }
}

TEST_P(EveryOp, DeltaNetWithOddRowsAndHeadsOf128) {
  const Extras delta{{DeltaConv::kName, DeltaConvBackward::kName, DeltaRule::kName,
                      DeltaRuleBackward::kName, GatedNorm::kName, GatedNormBackward::kName,
                      DeltaStep::kName}};
  check({.batch = 2,
         .seq = compute().dtype == DType::kBF16 ? 331 : 70,
         .channels = 768,
         .heads = 6,
         .kv_heads = 2},
        delta);
  check({.batch = 1, .seq = 64, .channels = 256, .heads = 2, .accumulate = true}, delta);
  check({1, 1, 256, 2, 1}, delta);
}

TEST_P(EveryOp, ExpertsWithOddWidthsAndManyTiles) {
  const Extras routing{{Route::kName, RouteBackward::kName, TallyRoutes::kName, GroupPicks::kName,
                        CombineRows::kName, DecodeExperts::kName}};
  check({.batch = 3,
         .seq = 50,
         .channels = 8,
         .heads = 1,
         .experts = kMostExperts,
         .picks = kMostPicks},
        routing);
  check({.batch = 2, .seq = 3, .channels = 16, .heads = 1, .experts = 1, .picks = 1}, routing);
  check({.batch = 1, .seq = 1, .channels = 2056, .heads = 1, .mlp = 520, .experts = 3, .picks = 2},
        {{DecodeExperts::kName}});
  const Extras matmuls{{ExpertMatmul::kName, Fp8ExpertMatmul::kName, ExpertWeightGrad::kName}};
  check({.batch = 1, .seq = 500, .channels = 208, .heads = 1, .mlp = 168}, matmuls);
  if (compute().dtype != DType::kBF16) return;
  // Each block gets several tiles, of all heights.
  check({.batch = 4,
         .seq = 1500,
         .channels = 256,
         .heads = 1,
         .mlp = 128,
         .experts = 140,
         .picks = 4},
        matmuls);
}

TEST(QuantizedMatmul, IsRightInEachWidthOfVectorThatTheCpuHas) {
  const std::shared_ptr<Backend> device = cpu::make_backend();
  Backend& backend = *device;
  GuardedMemory memory(backend, false);
  Executor executor(backend, memory);
  for (const lab::Case& each : lab::cases_named(QuantizedMatmul::kName)) {
    for (int lanes = 4; lanes <= cpu::widest_lanes(); lanes *= 2) {
      const Op op = each.make(executor, {5, 1, 128, 2, 16});
      Values expected = values_of(backend, op);
      apply_in_float64(op, expected);
      const auto& matmul = op.get<QuantizedMatmul>();
      cpu::dot_matmul(matmul, memory.allocate(matmul.plain.x.shape(), DType::kF32).as<float>(),
                      lanes);
      expect_outputs(backend, op, expected, "dot");
    }
  }
  memory.expect_intact();
}

TEST_P(EveryOp, ListsTheLowerIdFirstAmongEqualLogits) {
  Backend& backend = *compute().backend;
  for (const int64_t vocab : {7, 3000}) {
    const auto op = make<ScoreTokens>({4, 5, 8, 1, vocab});
    const Tensor logits = backend.download(op.logits);
    for (float& logit : elements<float>(logits)) logit = std::round(logit / 3);
    backend.upload(logits, op.logits);
    check_all_variants(backend, op);
  }
}

TEST_P(EveryOp, LargeVocabulary) {
  for (const int64_t vocab : {50257, 131000, 262144})
    check({1, 3, 8, 1, vocab},
          {{CrossEntropy::kName, Sample::kName, AdjustLogits::kName, ScoreTokens::kName}});
}

TEST_P(EveryOp, ClassifierGradientsAddUpToZeroFarFromZero) {
  Backend& backend = *compute().backend;
  auto op = make<CrossEntropy>({1, 16, 8, 1, 50257});
  op.logits = backend.allocate(op.logits.shape(), DType::kF32);  // bf16's rounding would hide it.
  const Tensor logits = host_tensor(op.logits.shape());
  fill_normal(logits.as<float>(), logits.size(), 3, Random(0, Purpose::kLab));
  for (int64_t i = 0; i < logits.size(); ++i) {
    float& logit = logits.as<float>()[i];
    logit = i % logits.cols() == 0 ? -981 : logit - 1000;  // The first outweighs most by 2²⁴.
  }
  backend.upload(logits, op.logits);
  Executor(backend, backend).run(op);
  const Tensor gradients = backend.download(op.logits);
  for (int64_t row = 0; row < gradients.rows(); ++row) {
    const std::span<float> values = elements<float>(gradients.slice(row, 1));
    // A GPU's thread adds 99 terms in a row, and fewer than 29 roundings come before and after.
    // The loss weights are below 1.
    EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0), 0, 128 * 0x1p-24);
  }
}

TEST_P(EveryOp, SamplesByEachFilterAndNeverPadding) {
  Backend& backend = *compute().backend;
  const std::array<RowSampling, 11> settings{{{0, 0, 1, 0},
                                              {1, 0, 1, 0},
                                              {0.3F, 0, 1, 0},
                                              {1e-30F, 0, 1, 0},
                                              {1e6F, 1, 1, 0},
                                              {2, 7, 1, 0},
                                              {2, 999, 1, 0},
                                              {1, 0, 0.5F, 0},
                                              {1, 0, 1e-9F, 0},
                                              {2, 0, 1, 0.3F},
                                              {2, 9, 0.9F, 0.1F}}};
  for (std::size_t shift = 0; shift < settings.size(); ++shift) {
    const auto op = make<Sample>({64, 5, 8, 1, 131});
    const Tensor of_rows = host_tensor(op.settings.shape());
    for (int64_t row = 0; row < of_rows.rows(); ++row)
      static_cast<RowSampling*>(of_rows.data())[row] = settings.at((row + shift) % settings.size());
    backend.upload(of_rows, op.settings);
    const Tensor logits = backend.download(op.logits);
    for (int64_t i = 0; i < logits.size(); ++i) {
      float& logit = logits.as<float>()[i];
      logit = i % logits.cols() < op.vocab ? std::round(4 * logit) / 4 - 100 : 1000;  // With ties.
    }
    logits.as<float>()[130] = shift % 2 == 0 ? NAN : -INFINITY;  // The first row gets no token.
    backend.upload(logits, op.logits);
    check_all_variants(backend, op);
  }
}

TEST_P(EveryOp, HeadSurvivesLogitsThatOverflowAnExponential) {
  Backend& backend = *compute().backend;
  const auto op = make<HeadLoss>({1, 4, 64, 1, 331});
  // Small whole numbers keep the logits exact in bf16. The rows' losses are near 6, 68, 99 and
  // 387. In the third, the exponentials overflow only for the first 256 tokens.
  const Tensor x = host_tensor(op.x.shape());
  const Tensor wte = host_tensor(op.weight.shape());
  const Tensor targets = host_tensor({4}, DType::kI32);
  constexpr std::array kScales{0.0F, 8.0F, 12.0F, 48.0F};
  for (int64_t row = 0; row < 4; ++row) x.as<float>()[row * 64] = kScales.at(row);
  for (int64_t token = 0; token < 331; ++token)
    wte.as<float>()[token * 64] = static_cast<float>(token % (token < 256 ? 9 : 8) - 4);
  backend.upload(x, op.x);
  backend.upload(wte, op.weight);
  backend.upload(targets, op.targets);
  check_all_variants(backend, op);
}

TEST_P(EveryOp, AttentionDropsWhatItsBackwardPassDrops) {
  constexpr int64_t kSeq = 64;
  constexpr float kRate = 0.25F;
  Backend& backend = *compute().backend;
  const StepClock clock{.seed = 5, .step = 2};
  auto back = make<AttentionBackward>({4, kSeq, kSeq, 1, 1});
  back.dropout = {kRate, &clock, 7};
  // With V the identity, y is the matrix of probabilities, which shows whichever mask was drawn.
  const Tensor qkv = backend.download(back.qkv);
  for (int64_t i = 0; i < back.y.size(); ++i) {
    const int64_t row = i / kSeq;
    qkv.as<float>()[(3 * row + 2) * kSeq + i % kSeq] = row % kSeq == i % kSeq ? 1 : 0;
  }
  backend.upload(qkv, back.qkv);
  const Attention forward{back.qkv, {}, back.y, back.lse, back.shape, back.dropout};
  Values forward_values = values_of(backend, forward);
  Executor executor(backend, backend);
  executor.run(forward);
  Values back_values = values_of(backend, back);
  executor.run(back);

  Vector mask = back_values["y"];
  for (double& factor : mask) factor = factor != 0 ? 1 / (1.0 - kRate) : 0;
  const double visible = 4.0 * kSeq * (kSeq + 1) / 2;
  const double mean = std::accumulate(mask.begin(), mask.end(), 0.0) / visible;
  EXPECT_NEAR(mean, 1, 5 * std::sqrt(kRate / (1 - kRate) / visible));
  forward_values["mask"] = back_values["mask"] = mask;
  apply_in_float64(forward, forward_values);
  apply_in_float64(back, back_values);
  expect_outputs(backend, forward, forward_values);
  expect_outputs(backend, back, back_values);
}

INSTANTIATE_TEST_SUITE_P(On, EveryOp, testing::Values(kCpu, kGpuFp32, kGpuBf16),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace kiln::test
