#include "settings/compute_settings.h"

#include "core/check.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "cuda/planned_gpu.h"
#include "distributed/host_communicator.h"
#include "system/log.h"
#include "system/pci.h"

namespace kiln {

namespace {

bool takes_gpu(DeviceChoice device) {
  if (device != DeviceChoice::kAuto) return device == DeviceChoice::kCuda;
  const std::optional<std::string> reason = cuda::why_unavailable();
  if (reason && cuda::has_idle_card())
    reject("this machine's GPU would stand idle: {}. To use the CPU, give --device cpu", *reason);
  if (reason && has_nvidia_card())
    notice_once(
        fmt::format("using the CPU, although this machine has an NVIDIA card: {}", *reason));
  return !reason;
}

}  // namespace

SettingsTable table_of(ComputeSettings& settings) {
  using enum Setting::Scope;
  using enum Setting::OnResume;
  static constexpr std::array<std::string_view, 3> kDeviceNames{"auto", "cpu", "cuda"};
  static constexpr std::array<std::string_view, 4> kPrecisionNames{"auto", "fp32", "bf16", "fp8"};
  return under_heading(kDeviceHeading,
                       {
                           Setting::choice("--device", settings.device, kDeviceNames)
                               .with(kOfTheJob)
                               .says("auto takes a GPU if there is one"),
                           Setting::choice("--precision", settings.precision, kPrecisionNames)
                               .with(kOfTheJob)
                               .says("auto is bf16 on a GPU and fp32 on the CPU. fp8 is bf16 with "
                                     "FP8 for training's matmuls"),
                           Setting::texts("--kernel", settings.kernels)
                               .with(kOfTheJob)
                               .says("OP=VARIANT[:BLOCK]: run an op with that variant"),
                           Setting::text("--tuning", settings.tuning)
                               .with(kProcess)
                               .says("Follow the matmul choices in a run's tuning.txt"),
                           Setting::toggle("--no-cudnn", settings.no_cudnn)
                               .with(kOfTheJob)
                               .says("Use only kiln's own attention kernels"),
                           Setting::toggle("--one-stream", settings.one_stream)
                               .with(kOfTheJob)
                               .says("Keep weight gradients on the main stream"),
                       });
}

Compute ComputeSettings::open(DType automatic) const {
  const bool gpu = takes_gpu(device);
  const bool fp8 = precision == PrecisionChoice::kFp8;
  const char* needed = fp8 ? "a GPU of compute capability 8.9 or more, such as an H100" : "a GPU";
  if (fp8 && device == DeviceChoice::kCpu) {
    notice_once("the CPU only imitates FP8's rounding, which is slower than fp32");
  } else if (!gpu && (fp8 || precision == PrecisionChoice::kBf16)) {
    reject("--precision {} needs {}; the CPU computes in fp32 ({})", fp8 ? "fp8" : "bf16", needed,
           device == DeviceChoice::kCpu ? "--device is cpu" : cuda::why_unavailable().value_or(""));
  }
  Compute compute;
  if (!gpu) {
    compute.backend = cpu::make_backend();
  } else if (only_plans && cuda::why_unavailable()) {
    compute.backend = cuda::make_planned_gpu();
  } else {
    compute.backend = cuda::make_backend({!no_cudnn, tuning, tuning_is_optional});
  }
  if (gpu && precision != PrecisionChoice::kFp32)
    compute.dtype = precision == PrecisionChoice::kAuto ? automatic : DType::kBF16;
  if (const DeviceInfo& info = compute.backend->info(); gpu && fp8 && !info.has_fp8)
    reject("--precision fp8 needs {}, and {} has no FP8; use bf16", needed, info.name);
  compute.fp8 = fp8;
  compute.options.kernels = parse_kernel_choices(kernels, compute.backend->variants());
  compute.options.side_stream = !one_stream;
  return compute;
}

Compute ComputeSettings::open_for_generation() const {
  if (takes_gpu(device)) return open();
  if (precision == PrecisionChoice::kFp8)
    reject("--precision fp8 is for training's matmuls; --quantize fp8 generates from 8 bits");
  ComputeSettings in_fp32 = *this;
  in_fp32.precision = PrecisionChoice::kFp32;
  Compute compute = in_fp32.open();
  // With BLAS, a sequence's logits would depend on the sequences beside it.
  for (const char* op : {"matmul", "expert_matmul", "quantized_matmul", "quantized_expert_matmul"})
    compute.options.kernels.try_emplace(op, KernelChoice{"dot"});
  if (precision == PrecisionChoice::kAuto) compute.matrices = MatrixStorage::kAsStored;
  if (precision == PrecisionChoice::kBf16) compute.matrices = MatrixStorage::kBf16;
  return compute;
}

Compute ComputeSettings::open(const distributed::ProcessGroup& group) const {
  if (group.ranks() == 1) return open();
  if (device != DeviceChoice::kCpu && !cuda::why_unavailable())
    cuda::choose_gpu(group.local_rank());
  Compute compute = open();
  const bool gpu = compute.backend->info().is_gpu;
  group.require_same({{"the device", gpu ? "a GPU" : "the CPU"}});
  compute.communicator = gpu && !cuda::is_planned_gpu(*compute.backend)
                             ? cuda::make_communicator(compute.backend, group)
                             : distributed::make_host_communicator(group);
  return compute;
}

}  // namespace kiln
