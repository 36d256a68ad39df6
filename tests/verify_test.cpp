#include "lab/verify.h"

#include <fmt/core.h>

#include <cmath>

#include "lab/kernel_bench.h"
#include "ops/cross_entropy.h"
#include "ops/paged_attention.h"
#include "support.h"

namespace kiln::test {
namespace {

struct Fault {
  std::string_view op, output;
  int call;  ///< Which of the op's calls goes wrong, from 0.
  float error = 1000;
};

/// A back end with one wrong value planted in one kernel's output.
class Faulty final : public Backend {
 public:
  Faulty(std::shared_ptr<Backend> real, Fault fault) : real_(std::move(real)), fault_(fault) {
    for (Variant variant : real_->variants()) {
      if (variant.tier != Tier::kUnfused) {
        variant.kernel = [this, run = variant.kernel](Call& call, const Op& op) {
          return plant(call, op, run);
        };
      }
      variants_.push_back(variant);
    }
  }

  [[nodiscard]] const DeviceInfo& info() const override { return real_->info(); }
  [[nodiscard]] MemoryInfo memory() const override { return real_->memory(); }
  [[nodiscard]] const std::vector<Variant>& variants() const override { return variants_; }
  Tensor allocate(const Shape& shape, DType dtype) override {
    return real_->allocate(shape, dtype);
  }
  Tensor allocate_staging(const Shape& shape, DType dtype) override {
    return real_->allocate_staging(shape, dtype);
  }
  void copy(const Tensor& from, const Tensor& to) override { real_->copy(from, to); }
  void fill_bytes(const Tensor& tensor, uint8_t value) override {
    real_->fill_bytes(tensor, value);
  }
  void synchronize() override { real_->synchronize(); }
  std::unique_ptr<Event> make_event() override { return real_->make_event(); }

 private:
  bool plant(const Call& outer, Op op, const std::function<bool(Call&, const Op&)>& run) {
    Executor executor(*real_, *real_);
    Call call(executor, Stream::kMain, outer.dry(), 0);
    if (!run(call, op)) return false;
    if (outer.dry() || op.name() != fault_.op || calls_++ != fault_.call) return true;
    for (const Operand& operand : op.operands()) {
      if (operand.name != fault_.output) continue;
      const Tensor host = download(*operand.tensor);
      if (is_real(host.dtype())) {
        elements<float>(host)[1] += fault_.error;
      } else {
        elements<int32_t>(host)[1] += 1;
      }
      upload(host, *operand.tensor);
    }
    return true;
  }

  std::shared_ptr<Backend> real_;
  Fault fault_;
  int calls_ = 0;
  std::vector<Variant> variants_;
};

Compute with_fault(Compute compute, const Fault& fault) {
  compute.backend = std::make_shared<Faulty>(compute.backend, fault);
  return compute;
}

std::vector<std::string> failures(const lab::Findings& findings) {
  std::vector<std::string> failed;
  for (const lab::Finding& finding : findings) {
    if (!finding.comparison.passed)
      failed.push_back(fmt::format("{} {}", finding.layer, finding.kernel));
  }
  return failed;
}

class Verify : public TargetTest {};

TEST_P(Verify, PassesAgainstItsReference) {
  for (const auto& [config, seq] : {std::pair{kSmall, 128},
                                    {kSmall, 37},
                                    {kOdd, 37},
                                    {kOdd, 1},
                                    {kQwen3, 64},
                                    {kOddQwen2, 37},
                                    {kQwen35, 70},
                                    {kGemma4, 37}}) {
    const lab::Findings findings = lab::verify_kernels(compute(), noisy_weights(config), 3, seq, 0);
    EXPECT_GT(findings.size(), 2 * 18);
    EXPECT_THAT(failures(findings), testing::IsEmpty()) << to_string(config) << ", T=" << seq;
  }
}

TEST_P(Verify, ReportsAFaultInEachKindOfKernelAndNoOther) {
  const std::map<std::string_view, std::string_view> outputs{{"encoder", "y"},
                                                             {"sort_tokens", "sorted"},
                                                             {"encoder_backward", "dwte"},
                                                             {"layernorm", "y"},
                                                             {"layernorm_backward", "dx"},
                                                             {"matmul", "y"},
                                                             {"matmul_dinput", "dx"},
                                                             {"matmul_dweight", "dweight"},
                                                             {"bias_gradient", "dbias"},
                                                             {"gelu", "y"},
                                                             {"gelu_backward", "dx"},
                                                             {"matmul_gelu", "pre"},
                                                             {"matmul_gelu_backward", "dpre"},
                                                             {"attention", "y"},
                                                             {"attention_backward", "dqkv"},
                                                             {"classifier", "logits"},
                                                             {"head", "dx"}};
  const HostWeights weights = noisy_weights(kSmall);
  std::set<std::string> planted;
  for (const lab::Finding& first : lab::verify_kernels(compute(), weights, 2, 64, 0)) {
    if (!planted.insert(first.kernel).second) continue;
    const Compute faulty = with_fault(compute(), {first.kernel, outputs.at(first.kernel), 0});
    EXPECT_THAT(failures(lab::verify_kernels(faulty, weights, 2, 64, 0)),
                testing::ElementsAre(fmt::format("{} {}", first.layer, first.kernel)));
  }
  EXPECT_GE(planted.size(), 13);
}

KILN_ON_ALL_TARGETS(Verify);

class ActivationsFile : public TargetTest {
 protected:
  ActivationsFile() { lab::write_activations(compute_for(kCpu), weights_, 2, 16, 0, path_); }

  [[nodiscard]] std::vector<std::string> failures_with(const Fault& fault) const {
    return failures(lab::verify_activations(with_fault(compute(), fault), weights_, path_));
  }

  TempFolder folder_;
  Path path_ = folder_ / "activations.bin";
  HostWeights weights_ = noisy_weights(kSmall);
};

TEST_P(ActivationsFile, ChecksEveryRecordInBothLayouts) {
  const int64_t unit = int64_t{4} * 2 * 16 * kSmall.channels;
  constexpr int64_t kBody = 1024 + 4 * 2 * 16;
  std::string bytes(MappedFile(path_).text());
  ASSERT_EQ(bytes.size(), kBody + unit * (18 * kSmall.layers + 5));
  EXPECT_EQ(bytes.substr(kBody + unit, 3 * unit), std::string(3 * unit, '\0'));
  const Path compact = folder_.write("compact.bin", bytes.erase(kBody + unit, 3 * unit));
  for (const Path& path : {path_, compact}) {
    const lab::Findings findings = lab::verify_activations(compute(), weights_, path);
    EXPECT_EQ(findings.size(), 10 * kSmall.layers + 2);
    EXPECT_THAT(failures(findings), testing::IsEmpty());
  }
}

TEST_P(ActivationsFile, ReportsOnlyTheFaultyKernel) {
  using testing::ElementsAre;
  EXPECT_THAT(failures_with({"encoder", "y", 0}), ElementsAre("-1 encoder"));
  EXPECT_THAT(failures_with({"layernorm", "y", 2}), ElementsAre("1 layernorm"));
  EXPECT_THAT(failures_with({"layernorm", "y", 4}), ElementsAre("-1 layernorm"));
  EXPECT_THAT(failures_with({"layernorm", "sum", 2}), ElementsAre("0 residual"));
  EXPECT_THAT(failures_with({"matmul", "y", 1}), ElementsAre("0 matmul"));
  EXPECT_THAT(failures_with({"attention", "y", 1, NAN}), ElementsAre("1 attention"));
  // Whether GELU is fused depends on the device, so exactly one of these faults is planted.
  auto gelu = failures_with({"gelu", "y", 1});
  if (gelu.empty()) {
    gelu = failures_with({"matmul_gelu", "y", 1});
    EXPECT_THAT(failures_with({"matmul_gelu", "pre", 0}), ElementsAre("0 matmul"));
  }
  EXPECT_THAT(gelu, ElementsAre("1 gelu"));
}

TEST_P(ActivationsFile, ACutFileOrAnotherModelGetsBothSizes) {
  const std::string bytes(MappedFile(path_).text());
  const Path cut = folder_.write("cut.bin", bytes.substr(0, 5000));
  expect_rejected([&] { std::ignore = lab::verify_activations(compute(), weights_, cut); },
                  {"cut.bin", std::to_string(bytes.size()), "found 5000"});
  expect_rejected(
      [&] { std::ignore = lab::verify_activations(compute(), noisy_weights(kOdd), path_); },
      {"another model", "found " + std::to_string(bytes.size())});
}

INSTANTIATE_TEST_SUITE_P(On, ActivationsFile, testing::Values(kCpu, kGpuFp32),
                         testing::PrintToStringParamName());

Tensor tensor_of(const std::vector<float>& values) {
  Tensor tensor = host_tensor({std::ssize(values)});
  std::copy(values.begin(), values.end(), tensor.as<float>());
  return tensor;
}

TEST(RecordedMetric, IsAbsoluteBelowOneAndRelativeAbove) {
  const auto result =
      lab::compare_as_recorded(tensor_of({0.5F, 104, 212}), tensor_of({0.25F, 100, 200}));
  EXPECT_EQ(result.mismatches, 2);
  EXPECT_DOUBLE_EQ(result.max_error, 0.25);
  EXPECT_NEAR(result.rmse, std::sqrt((0.0625 + 0.0016 + 0.0036) / 3), 1e-12);
  EXPECT_FALSE(lab::compare_as_recorded(tensor_of({0.002F}), tensor_of({0})).passed);
  EXPECT_TRUE(lab::compare_as_recorded(tensor_of({0.0009F}), tensor_of({0})).passed);
}

TEST(RecordedMetric, NanOnEitherSideFails) {
  EXPECT_FALSE(lab::compare_as_recorded(tensor_of({NAN}), tensor_of({0})).passed);
  EXPECT_FALSE(lab::compare_as_recorded(tensor_of({0}), tensor_of({NAN})).passed);
  EXPECT_FALSE(lab::compare_to_scale(tensor_of({NAN}), tensor_of({NAN}), 1).passed);
}

TEST(Comparison, OneValueThatIsNotFiniteMakesEachErrorInfinite) {
  const Tensor finite = tensor_of({1, 2, 3});
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    const Tensor spoiled = tensor_of({1, bad, 3});
    for (lab::Comparison result :
         {lab::compare_to_scale(spoiled, finite, 1), lab::compare_to_scale(finite, spoiled, 1),
          lab::compare_within(spoiled, finite, 1, 1), lab::compare_as_recorded(spoiled, spoiled)}) {
      result.merge(lab::compare_to_scale(finite, finite, 1));
      EXPECT_EQ(result.rmse, INFINITY) << bad;
      EXPECT_EQ(result.max_error, INFINITY) << bad;
    }
  }
}

TEST(Tolerance, AVariantGetsNoRoomForRoundingsThatOnlyAnotherMakes) {
  const Tensor t = host_tensor({16, 16}, DType::kBF16);
  const HeadLoss head{t, t, t, t, t, t, t};
  const Fp8HeadLoss narrow{head, t, t};
  const double in_bf16 = lab::tolerance_for(head, "dx");
  EXPECT_EQ(lab::tolerance_for(narrow, "dx", "unfused"), in_bf16);
  EXPECT_DOUBLE_EQ(lab::tolerance_for(narrow, "dx", "hopper"), in_bf16 + 0x1p-3 + 0x1p-4);
  const PagedAttention paged{t, t, t, t, t};
  EXPECT_DOUBLE_EQ(lab::tolerance_for(paged, "y", "simple") + 0x1p-8,
                   lab::tolerance_for(paged, "y", "mma"));
}

TEST(KernelBench, DoesNotTimeAVariantThatIsWrong) {
  const lab::Case gelu = lab::cases_named("gelu").front();
  const lab::KernelBenchSettings settings{{2, 16, 64, 1, 331}};
  const auto right = lab::bench_kernel(compute_for(kCpu), gelu, settings).timings.at(0);
  const auto wrong =
      lab::bench_kernel(with_fault(compute_for(kCpu), {"gelu", "y", 0}), gelu, settings)
          .timings.at(0);
  EXPECT_TRUE(right.check.passed);
  EXPECT_GT(right.milliseconds, 0);
  EXPECT_EQ(wrong.check.mismatches, 1);
  EXPECT_EQ(wrong.milliseconds, 0);
}

TEST(KernelChoice, AnUnknownNameGetsTheKnownOnes) {
  const auto& variants = compute_for(kCpu).backend->variants();
  EXPECT_EQ(parse_kernel_choices({"gelu=cpu:64"}, variants).at("gelu").block_size, 64);
  expect_rejected([&] { std::ignore = parse_kernel_choices({"gleu=cpu"}, variants); },
                  {"gleu", "gelu, gelu_backward"});
  expect_rejected([&] { std::ignore = parse_kernel_choices({"gelu=fast"}, variants); },
                  {"fast", "has cpu"});
  expect_rejected([&] { std::ignore = parse_kernel_choices({"gelu=cpu:33"}, variants); },
                  {"multiple of 32"});
}

using GpuKernelChoice = GpuTest;

TEST_F(GpuKernelChoice, MakesTheModelUseThatVariant) {
  Compute compute = compute_for(kGpuBf16);
  compute.options.kernels = parse_kernel_choices(
      {"matmul_gelu_backward=unfused", "gelu_backward=scalar:64"}, compute.backend->variants());
  EXPECT_THAT(lab::verify_kernels(compute, noisy_weights(kSmall), 2, 64, 0),
              testing::Contains(testing::Field(&lab::Finding::variant, "scalar")));
}

}  // namespace
}  // namespace kiln::test
