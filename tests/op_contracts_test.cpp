// What holds for every op: its variants have cases, and its gradients are gradients.

#include <fmt/format.h>

#include <numeric>
#include <set>

#include "float64_outputs.h"
#include "lab/kernel_bench.h"
#include "ops/attention.h"
#include "ops/rope.h"
#include "support.h"

namespace kiln::test {
namespace {

/// The settings of each of the lab's cases, by op, with each precision and with and without sums.
std::map<std::string_view, std::set<std::vector<std::string>>> settings_of_cases() {
  std::map<std::string_view, std::set<std::vector<std::string>>> found;
  Arena arena;
  Executor maker(*compute_for(kCpu).backend, arena, {.dry = true});
  for (const lab::Case& which : lab::all_cases()) {
    for (const auto& [dtype, accumulate] : {std::pair{DType::kF32, false}, {DType::kBF16, true}}) {
      const lab::CaseShape shape{.batch = 2,
                                 .seq = 6,
                                 .channels = 12,
                                 .heads = 2,
                                 .vocab = 17,
                                 .layers = 1,
                                 .dtype = dtype,
                                 .accumulate = accumulate};
      found[which.op].insert(which.make(maker, shape).settings());
    }
  }
  return found;
}

// This needs no GPU, so a CUDA variant's claim is held to a case even where it cannot be run.
TEST(Cases, CoverEachSettingThatAVariantHandles) {
  auto cases = settings_of_cases();
  for (const Variant& variant : registered_variants(
           {Tier::kCpu, Tier::kHopper, Tier::kLibrary, Tier::kGeneric, Tier::kUnfused})) {
    std::set<std::string> covered;
    for (const std::vector<std::string>& settings : cases[variant.op]) {
      if (!variant.handles_all(settings)) continue;
      covered.insert(settings.begin(), settings.end());
      covered.emplace(kPassedOn);
    }
    // cuDNN draws a mask of its own, so attention's dropout has a test of its own.
    if (variant.op.starts_with(Attention::kName)) covered.insert("dropout");
    EXPECT_FALSE(covered.empty()) << variant.op << "=" << variant.name << " takes no case";
    EXPECT_THAT(covered, testing::IsSupersetOf(variant.handles))
        << variant.op << "=" << variant.name;
  }
}

TEST(Variant, DeclinesASettingThatItHasNotListed) {
  Backend& cpu = *compute_for(kCpu).backend;
  Executor maker(cpu, cpu);
  const Op made = lab::cases_named(Attention::kName).front().make(maker, {2, 6, 12, 2, 17});
  const auto& plain = made.get<Attention>();
  const Variant older =
      variant("older", +[](Call&, const Attention&) { return true; }, {"heads", "head_size"});
  EXPECT_TRUE(lab::probe(cpu, older, plain).accepts);
  const std::vector<std::function<void(Attention&)>> changes{
      [](Attention& op) { op.shape.window = 3; }, [](Attention& op) { op.shape.kv_heads = 1; },
      [](Attention& op) { op.sequence_starts = op.lse; }, [](Attention& op) { op.lse = {}; },
      [](Attention& op) { op.dropout.rate = 0.5F; }};
  for (const auto& change : changes) {
    Attention op = plain;
    change(op);
    EXPECT_FALSE(lab::probe(cpu, older, op).accepts)
        << fmt::format("{}", fmt::join(Op(op).settings(), ", "));
  }
}

void expect_derivative(const Op& op, const Values& point, std::string_view input,
                       const Vector& gradient) {
  // With h = 1e-5, truncation costs about h² and rounding about 1e-14 / h.
  constexpr double kNudge = 1e-5;
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    const auto objective = [&](double nudge) {
      Values values = point;
      values[input][i] += nudge;
      return reference_for(op).objective(op, values);
    };
    ASSERT_NEAR(gradient[i], (objective(kNudge) - objective(-kNudge)) / (2 * kNudge), 1e-7)
        << "by " << input << "[" << i << "]";
  }
}

// The back ends are held to the float64 ops, and this holds those to the definition of a gradient.
// Each output of each case is checked whose name starts with a d.
TEST(FiniteDifferences, MatchEachFloat64Gradient) {
  Backend& cpu = *compute_for(kCpu).backend;
  Executor maker(cpu, cpu);
  std::set<std::string_view> checked;
  for (const lab::Case& which : lab::all_cases()) {
    Op op = which.make(maker,
                       {.batch = 2, .seq = 4, .channels = 6, .heads = 2, .vocab = 7, .layers = 1});
    SCOPED_TRACE(describe(op));
    Operands gradients = op.operands();
    // A selector's dweight is by definition a product with the whole one, which other cases check.
    const bool selects = std::ranges::count(gradients, "selector", &Operand::name) > 0;
    std::erase_if(gradients, [&](const Operand& operand) {
      return operand.access == Access::kRead || !operand.name.starts_with('d') ||
             (selects && operand.name == "dweight");
    });
    if (gradients.empty()) continue;
    ASSERT_TRUE(reference_for(op).objective) << "an op with gradients needs an objective";
    Values point = values_of(cpu, op);
    for (const Operand& gradient : gradients) {
      point[gradient.name].assign(gradient.tensor->size(), 0);
      point[gradient.name.substr(1)].resize(gradient.tensor->size());  // The op may not need it.
    }
    reference_for(op).objective(op, point);
    Values result = point;
    apply_in_float64(op, result);
    for (const Operand& gradient : gradients)
      expect_derivative(op, point, gradient.name.substr(1), result[gradient.name]);
    checked.insert(which.op);
  }
  EXPECT_THAT(checked, testing::IsSupersetOf({"layernorm_backward", "attention_backward", "head"}));
}

// A linear map's backward pass is its transpose, so ⟨R·x, y⟩ = ⟨x, Rᵀ·y⟩.
TEST(FiniteDifferences, AreNotNeededForRopeWhoseInverseIsItsTranspose) {
  Backend& cpu = *compute_for(kCpu).backend;
  Executor maker(cpu, cpu);
  const Op made = lab::cases_named(Rope::kName).back().make(maker, {2, 6, 12, 2, 17});
  Rope op = made.get<Rope>();
  Values forward = values_of(cpu, op);
  const Vector x = forward["qkv"];
  const Vector y(x.rbegin(), x.rend());
  Values backward = forward;
  backward["qkv"] = y;
  apply_in_float64(op, forward);
  op.inverse = true;
  apply_in_float64(op, backward);
  EXPECT_NEAR(std::inner_product(y.begin(), y.end(), forward["qkv"].begin(), 0.0),
              std::inner_product(x.begin(), x.end(), backward["qkv"].begin(), 0.0),
              1e-12 * static_cast<double>(x.size()));
}

}  // namespace

}  // namespace kiln::test
