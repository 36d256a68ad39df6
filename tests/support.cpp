#include "support.h"

#include <cstdlib>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "lab/verify.h"
#include "system/environment.h"

namespace kiln::test {

void require_gpu() {
  const std::optional<std::string> reason = cuda::why_unavailable();
  if (!reason) return;
  if (std::getenv("KILN_REQUIRE_GPU") != nullptr) FAIL() << "no GPU: " << *reason;
  GTEST_SKIP() << "no GPU: " << *reason;
}

Compute compute_for(const Target& target) {
  // Never destroyed, since CUDA's libraries may shut down before a static object would.
  static auto& backends = *new std::map<std::pair<bool, bool>, std::shared_ptr<Backend>>;
  std::shared_ptr<Backend>& backend = backends[{target.gpu, target.cudnn}];
  if (!backend) backend = target.gpu ? cuda::make_backend({target.cudnn}) : cpu::make_backend();
  return {backend, target.dtype};
}

TempFolder::TempFolder() {
  std::string pattern = (std::filesystem::temp_directory_path() / "kiln-test-XXXXXX").string();
  if (mkdtemp(pattern.data()) == nullptr) throw Error("cannot make " + pattern);
  path_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Path TempFolder::write(const std::string& name, std::string_view bytes) const {
  make_folder((path_ / name).parent_path());
  write_file(path_ / name, bytes);
  return path_ / name;
}

bool runs_hopper_kernels() {
  const std::string& name = compute_for(kGpuBf16).backend->info().name;
  const bool is_hopper =
      name.find("H100") != std::string::npos || name.find("H200") != std::string::npos;
  return is_hopper && environment("KILN_NO_HOPPER").value_or("0") == "0";
}

HostWeights noisy_weights(const Config& config) {
  HostWeights weights = fresh_weights(config, 1);
  for (const Parameter& parameter : weights.parameters()) {
    const Tensor noise = host_tensor(parameter.shape);
    fill_normal(noise.as<float>(), noise.size(), 0.05F, Random(2, Purpose::kLab, parameter.offset));
    for (int64_t i = 0; i < noise.size(); ++i)
      weights[parameter].as<float>()[i] += noise.as<float>()[i];
  }
  return weights;
}

Tensor flattened(const WeightSource& weights) {
  const std::vector<Parameter> parameters = ParameterTable(weights.config).parameters;
  const int64_t constants = std::ranges::count(parameters, Role::kConstant, &Parameter::role);
  Tensor all = host_tensor({weights.config.parameter_count() + constants});
  int64_t first = 0;
  for (const Parameter& parameter : parameters) {
    convert_on_host(weights.read(parameter), all.slice(first, parameter.shape.size()));
    first += parameter.shape.size();
  }
  return all;
}

Batch random_batch(const Config& config, int64_t rows, int64_t seq, uint64_t seed) {
  return Batch::of_rows(
      lab::random_tokens({2, rows, seq}, config.vocab, Random(seed, Purpose::kLab)));
}

bool same_bytes(const Tensor& a, const Tensor& b) {
  return a.bytes() == b.bytes() && std::memcmp(a.data(), b.data(), a.bytes()) == 0;
}

}  // namespace kiln::test
