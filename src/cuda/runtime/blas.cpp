#include "cuda/runtime/blas.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "core/host_tensor.h"
#include "ops/executor.h"

namespace kiln::cuda {
namespace {

constexpr int64_t kWorkspaceBytes = 32 << 20;  // What NVIDIA recommends for Hopper.
constexpr int kMaxCandidates = 8;

using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Description = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;

void check_blas(cublasStatus_t status, std::string_view doing) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail("cuBLASLt, {}: {}", doing, cublasLtGetStatusString(status));
  }
}

/// cuBLASLt is column-major, so it sees each of our matrices as its transpose. It is therefore
/// asked for outᵀ = Bᵀ · Aᵀ, with our second operand as its first.
Layout layout_of(const Tensor& matrices, int64_t batches) {
  static const std::map<DType, cudaDataType> types{{DType::kF32, CUDA_R_32F},
                                                   {DType::kBF16, CUDA_R_16BF},
                                                   {DType::kE4M3, CUDA_R_8F_E4M3},
                                                   {DType::kE5M2, CUDA_R_8F_E5M2}};
  cublasLtMatrixLayout_t raw = nullptr;
  check_blas(cublasLtMatrixLayoutCreate(&raw, types.at(matrices.dtype()), matrices.cols(),
                                        matrices.rows() / batches, matrices.cols()),
             "describing a matrix");
  Layout layout(raw);
  const auto set_attribute = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    check_blas(cublasLtMatrixLayoutSetAttribute(raw, attribute, &value, sizeof(value)),
               "describing a batch");
  };
  if (batches > 1) {
    set_attribute(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batches));
    set_attribute(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrices.size() / batches);
  }
  return layout;
}

template <class T>
void set(const Description& description, cublasLtMatmulDescAttributes_t attribute, T value) {
  check_blas(cublasLtMatmulDescSetAttribute(description.get(), attribute,
                                            static_cast<const void*>(&value), sizeof(T)),
             "describing a matmul");
}

void set_pointers(const Description& description, const Gemm& gemm, const Epilogue& epilogue) {
  if (gemm.bias) set(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias.data());
  if (epilogue.pre)
    set(description, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, epilogue.pre.data());
  if (gemm.a_scale) {
    set(description, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.b_scale.data());
    set(description, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.a_scale.data());
  }
}

cublasLtEpilogue_t epilogue_code(const Gemm& gemm, const Epilogue& epilogue) {
  if (epilogue.kind == Epilogue::kGeluBackward) return CUBLASLT_EPILOGUE_DGELU;
  if (epilogue.kind == Epilogue::kGelu) return CUBLASLT_EPILOGUE_GELU_AUX_BIAS;
  return gemm.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

Description describe(const Gemm& gemm, const Epilogue& epilogue) {
  cublasLtMatmulDesc_t raw = nullptr;
  // CUBLAS_COMPUTE_32F keeps fp32 operands whole: it does not allow TF32.
  check_blas(cublasLtMatmulDescCreate(&raw, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a matmul");
  Description description(raw);
  set(description, CUBLASLT_MATMUL_DESC_TRANSA, gemm.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(description, CUBLASLT_MATMUL_DESC_TRANSB, gemm.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(description, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_code(gemm, epilogue));
  if (epilogue.pre) set(description, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, gemm.n());
  if (gemm.a_scale && gemm.k() <= Fp8Product::kLongestQuickSum)
    set(description, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  set_pointers(description, gemm, epilogue);
  return description;
}

/// Returns the largest power of two, up to 16, that divides all the addresses.
uint32_t common_alignment(const Gemm& gemm, const Epilogue& epilogue) {
  uintptr_t bits = 16;
  for (const Tensor* tensor : {&gemm.a, &gemm.b, &gemm.out, &gemm.bias, &gemm.addend, &gemm.a_scale,
                               &gemm.b_scale, &epilogue.pre}) {
    bits |= same_bits<uintptr_t>(tensor->data());
  }
  for (const Tensor* tensor : {&gemm.a, &gemm.b, &gemm.out}) {
    if (gemm.batches > 1) bits |= static_cast<uintptr_t>(tensor->bytes() / gemm.batches);
  }
  return static_cast<uint32_t>(bits & ~(bits - 1));
}

Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference_for(
    uint32_t alignment) {
  cublasLtMatmulPreference_t raw = nullptr;
  check_blas(cublasLtMatmulPreferenceCreate(&raw), "stating preferences");
  Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference(raw);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_blas(cublasLtMatmulPreferenceSetAttribute(raw, attribute, &value, sizeof(value)),
               "stating preferences");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  // Split-K partial sums stay in fp32, and are added in a fixed order.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto operand :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(operand, alignment);
  }
  return preference;
}

/// Times the candidates in turns, so that a drifting clock favours none, and compares medians.
std::size_t fastest(std::size_t candidates, const std::function<void(std::size_t)>& run,
                    cudaStream_t stream, const Tensor& workspace) {
  constexpr std::size_t kRounds = 7;
  if (candidates == 1) return 0;
  check(cudaDeviceSynchronize(), "waiting to time matmuls");
  std::vector<OwnedEvent> events;
  for (std::size_t turn = 0; turn < kRounds * candidates; ++turn) {
    // These fills keep the GPU busy while the host launches the matmul, so that a small matmul's
    // time does not include the launch.
    for (int fill = 0; fill < 2; ++fill) {
      check(cudaMemsetAsync(workspace.data(), 0, workspace.bytes(), stream), "timing a matmul");
    }
    check(cudaEventRecord(events.emplace_back(make_event()).get(), stream), "timing a matmul");
    run(turn % candidates);
    check(cudaEventRecord(events.emplace_back(make_event()).get(), stream), "timing a matmul");
  }
  check(cudaStreamSynchronize(stream), "timing matmuls");
  std::vector<float> medians;
  for (std::size_t candidate = 0; candidate < candidates; ++candidate) {
    std::array<float, kRounds> times{};
    for (std::size_t round = 0; round < kRounds; ++round) {
      const std::size_t at = 2 * (round * candidates + candidate);
      check(cudaEventElapsedTime(&times.at(round), events[at].get(), events[at + 1].get()),
            "timing a matmul");
    }
    std::sort(times.begin(), times.end());
    medians.push_back(times[kRounds / 2]);
  }
  return std::min_element(medians.begin(), medians.end()) - medians.begin();
}

}  // namespace

struct Blas::Plan {
  std::string shape;
  Description description;
  Layout first, second, out;
  std::vector<cublasLtMatmulHeuristicResult_t> candidates{};
  std::optional<std::size_t> tuned{};
};

Blas::Blas(const std::string& device_name, const Options& options)
    : tuning_(fmt::format("{} cuBLASLt {}", device_name, cublasLtGetVersion()), options.tuning_file,
              options.tuning_is_optional) {
  cublasLtHandle_t handle = nullptr;
  check_blas(cublasLtCreate(&handle), "starting");
  handle_.reset(handle);
}

Blas::~Blas() = default;

Blas::Plan* Blas::plan_for(const Gemm& gemm, const Epilogue& epilogue) {
  const uint32_t alignment = common_alignment(gemm, epilogue);
  const std::string shape =
      fmt::format("{}{}x{}x{},{}{},{}>{}{},epilogue{},align{}",
                  gemm.batches > 1 ? fmt::format("{}*", gemm.batches) : "", gemm.m(), gemm.n(),
                  gemm.k(), gemm.a_transposed ? 'T' : 'N', gemm.b_transposed ? 'T' : 'N',
                  to_string(gemm.a.dtype()), to_string(gemm.out.dtype()), gemm.addend ? "+" : "",
                  static_cast<int>(epilogue_code(gemm, epilogue)), alignment);
  std::unique_ptr<Plan>& plan = plans_[shape];
  if (!plan) {
    plan = std::make_unique<Plan>(
        Plan{shape, describe(gemm, epilogue), layout_of(gemm.b, gemm.batches),
             layout_of(gemm.a, gemm.batches), layout_of(gemm.out, gemm.batches)});
    // cuBLASLt reads the bias, the GELU's input and the scales 16 bytes at a time, and cannot be
    // told that they are less aligned.
    if (alignment < 16 && (gemm.bias || epilogue.pre || gemm.a_scale)) return nullptr;
    // In an FP8 matmul, cuBLASLt reads any bias as bf16.
    if (gemm.a_scale && gemm.bias && gemm.bias.dtype() != DType::kBF16) return nullptr;
    plan->candidates.resize(kMaxCandidates);
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_.get(), plan->description.get(), plan->first.get(), plan->second.get(),
        plan->out.get(), plan->out.get(), preference_for(alignment).get(), kMaxCandidates,
        plan->candidates.data(), &found);
    plan->candidates.resize(status == CUBLAS_STATUS_SUCCESS ? found : 0);
  }
  return plan->candidates.empty() ? nullptr : plan.get();
}

Tensor Blas::take_workspace(Call& call) { return call.scratch({kWorkspaceBytes}, DType::kU8); }

bool Blas::multiply(Call& call, const Gemm& gemm, const Epilogue& epilogue, Tensor workspace) {
  Plan* plan = plan_for(gemm, epilogue);
  if (plan == nullptr) return false;
  if (!workspace) workspace = take_workspace(call);
  if (call.dry()) return true;

  auto* stream = static_cast<cudaStream_t>(call.executor().backend().native_stream(call.stream()));
  set_pointers(plan->description, gemm, epilogue);
  const auto run = [&](std::size_t candidate) {
    const float beta = gemm.addend ? gemm.addend_factor : 0;
    const Tensor& addend = gemm.addend ? gemm.addend : gemm.out;
    check_blas(cublasLtMatmul(handle_.get(), plan->description.get(), &gemm.factor, gemm.b.data(),
                              plan->first.get(), gemm.a.data(), plan->second.get(), &beta,
                              addend.data(), plan->out.get(), gemm.out.data(), plan->out.get(),
                              &plan->candidates[candidate].algo, workspace.data(),
                              workspace.bytes(), stream),
               plan->shape);
  };
  if (mode_ == Mode::kTune && !plan->tuned) {
    const std::size_t count = plan->candidates.size();
    const std::size_t known = tuning_.find(plan->shape).value_or(count);
    const std::size_t choice = known < count ? known : fastest(count, run, stream, workspace);
    plan->tuned = choice;
    tuning_.use(plan->shape, choice);
  }
  run(mode_ == Mode::kIgnoreChoices ? 0 : plan->tuned.value_or(0));
  return true;
}

void Blas::run_in(Mode mode, const std::function<void()>& work) {
  const Mode before = std::exchange(mode_, mode);
  const std::shared_ptr<void> restore(nullptr, [this, before](void*) { mode_ = before; });
  work();
}

void Blas::tune(const std::function<void()>& work) {
  run_in(Mode::kTune, work);
  tuning_.save();
}

void Blas::run_untuned(const std::function<void()>& work) { run_in(Mode::kIgnoreChoices, work); }

}  // namespace kiln::cuda
