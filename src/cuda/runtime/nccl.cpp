#include "cuda/runtime/nccl.h"

#include <dlfcn.h>
#include <nccl.h>

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "cuda/runtime/runtime.h"
#include "distributed/heartbeat.h"
#include "distributed/host_communicator.h"
#include "system/environment.h"

namespace kiln::cuda {
namespace {

/// NCCL is over 200 MB, so only a run on several GPUs loads it.
class Nccl {
  // This member comes first, because the initializers below look their functions up in it.
  void* library_ = open();

  static void* open() {
    if (void* library = dlopen("libnccl.so.2", RTLD_NOW)) return library;
    reject("several GPUs need NCCL ({}); for a kiln from pip, run pip install nvidia-nccl-cu{}",
           dlerror(), CUDART_VERSION / 1000);
  }

  template <class Function>
  Function* find(const char* name) const {
    void* address = dlsym(library_, name);
    if (address == nullptr) reject("libnccl.so.2 has no {}; use a newer NCCL", name);
    return reinterpret_cast<Function*>(address);
  }

 public:
  decltype(&ncclGetErrorString) error_string =
      find<decltype(ncclGetErrorString)>("ncclGetErrorString");
  decltype(&ncclGetLastError) last_error = find<decltype(ncclGetLastError)>("ncclGetLastError");
  decltype(&ncclGetUniqueId) unique_id = find<decltype(ncclGetUniqueId)>("ncclGetUniqueId");
  decltype(&ncclCommInitRank) init_rank = find<decltype(ncclCommInitRank)>("ncclCommInitRank");
  decltype(&ncclCommDestroy) destroy = find<decltype(ncclCommDestroy)>("ncclCommDestroy");
  decltype(&ncclGroupStart) group_start = find<decltype(ncclGroupStart)>("ncclGroupStart");
  decltype(&ncclGroupEnd) group_end = find<decltype(ncclGroupEnd)>("ncclGroupEnd");
  decltype(&ncclReduceScatter) reduce_scatter =
      find<decltype(ncclReduceScatter)>("ncclReduceScatter");
  decltype(&ncclAllGather) all_gather = find<decltype(ncclAllGather)>("ncclAllGather");
  decltype(&ncclReduce) reduce = find<decltype(ncclReduce)>("ncclReduce");
  decltype(&ncclBroadcast) broadcast = find<decltype(ncclBroadcast)>("ncclBroadcast");
};

const Nccl& nccl() {
  static const Nccl loaded;
  return loaded;
}

void check_nccl(ncclResult_t status, std::string_view doing) {
  if (status == ncclSuccess) return;
  fail("NCCL, {}: {}. {}", doing, nccl().error_string(status), nccl().last_error(nullptr));
}

ncclDataType_t type_of(const Tensor& tensor) {
  if (tensor.dtype() == DType::kF32) return ncclFloat32;
  if (tensor.dtype() == DType::kBF16) return ncclBfloat16;
  fail("ranks exchange fp32 and bf16, not {}", to_string(tensor.dtype()));
}

bool are_equal(const Counts& counts) {
  return std::count(counts.begin(), counts.end(), counts[0]) == std::ssize(counts);
}

/// Rejects two ranks on one GPU. NCCL refuses that too, but only says "invalid usage". It treats
/// ranks with different NCCL_HOSTID as different machines, which lets tests share a GPU.
void reject_shared_gpus(const distributed::ProcessGroup& group) {
  int device = 0;
  check(cudaGetDevice(&device), "finding the GPU");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "reading the GPU's properties");
  const std::vector<std::string> gpus =
      group.share(std::string(bytes_of(std::span(properties.uuid.bytes))) +
                  environment("NCCL_HOSTID").value_or(""));
  for (auto gpu = gpus.begin(); gpu != gpus.end(); ++gpu) {
    if (const auto same = std::find(gpus.begin(), gpu, *gpu); same != gpu) {
      reject("ranks {} and {} have the same GPU; start no more on a machine than it has GPUs",
             same - gpus.begin(), gpu - gpus.begin());
    }
  }
}

class NcclCommunicator final : public distributed::GroupCommunicator {
 public:
  NcclCommunicator(std::shared_ptr<Backend> backend, const distributed::ProcessGroup& group)
      : GroupCommunicator(group), backend_(std::move(backend)) {
    ncclUniqueId id{};
    group.all_or_throw([&] {
      const Nccl& library = nccl();
      if (group.is_root()) check_nccl(library.unique_id(&id), "starting");
    });
    id = group.gather(id)[0];
    destroy_ = nccl().destroy;
    check_nccl(nccl().init_rank(&comm_, ranks(), id, rank()), "joining the GPUs");
    warm_up();
  }
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  ~NcclCommunicator() override {
    // This waits for the other ranks. After an error they may never come, and the process is about
    // to end anyway.
    if (std::uncaught_exceptions() == 0) destroy_(comm_);
  }

  void reduce_scatter(const Tensor& whole, const Tensor& own, const Counts& counts,
                      Stream which) override {
    check_parts(whole, own, counts);
    if (whole.size() == 0) return;
    const ncclDataType_t type = type_of(whole);
    if (are_equal(counts)) {
      check_nccl(nccl().reduce_scatter(whole.data(), own.data(), counts[0], type, ncclSum, comm_,
                                       stream(which)),
                 "summing");
      return;
    }
    for_each_part(whole, counts, "summing", [&](int owner, void* part) {
      // NCCL writes the output only on the owner, so the other ranks may pass any pointer.
      return nccl().reduce(part, owner == rank() ? own.data() : part, counts[owner], type, ncclSum,
                           owner, comm_, stream(which));
    });
  }

  void all_gather(const Tensor& own, const Tensor& whole, const Counts& counts,
                  Stream which) override {
    check_parts(whole, own, counts);
    if (whole.size() == 0) return;
    const ncclDataType_t type = type_of(whole);
    if (are_equal(counts)) {
      check_nccl(nccl().all_gather(own.data(), whole.data(), counts[0], type, comm_, stream(which)),
                 "gathering");
      return;
    }
    for_each_part(whole, counts, "gathering", [&](int owner, void* part) {
      // NCCL reads the input only on the owner, so the other ranks may pass any pointer.
      return nccl().broadcast(owner == rank() ? own.data() : part, part, counts[owner], type, owner,
                              comm_, stream(which));
    });
  }

 private:
  [[nodiscard]] cudaStream_t stream(Stream which) const {
    return static_cast<cudaStream_t>(backend_->native_stream(which));
  }

  /// Queues one collective for each rank's part that is not empty, all in one NCCL group.
  template <class Queue>
  static void for_each_part(const Tensor& whole, const Counts& counts, std::string_view doing,
                            const Queue& queue) {
    check_nccl(nccl().group_start(), doing);
    ncclResult_t status = ncclSuccess;
    auto* part = static_cast<std::byte*>(whole.data());
    for (int owner = 0; owner < std::ssize(counts) && status == ncclSuccess; ++owner) {
      if (counts[owner] > 0) status = queue(owner, part);
      part += counts[owner] * size_of(whole.dtype());
    }
    const ncclResult_t launched = nccl().group_end();
    check_nccl(status != ncclSuccess ? status : launched, doing);
  }

  /// Runs each kind of collective at a small and a large size. NCCL picks an algorithm by the size,
  /// and makes its connections and loads its kernels at first use, which should not happen during a
  /// graph capture.
  void warm_up() {
    constexpr int64_t kLargest = 4 << 20;
    for (const int64_t size : {int64_t{1} << 10, kLargest}) {
      for (const DType dtype : {DType::kBF16, DType::kF32}) {
        Counts counts(ranks(), round_up(ceil_div(size, ranks()), 64));
        exchange_zeros(counts, dtype);
        counts[0] *= 2;
        exchange_zeros(counts, dtype);
      }
    }
  }

  void exchange_zeros(const Counts& counts, DType dtype) {
    const Tensor whole =
        backend_->allocate({std::accumulate(counts.begin(), counts.end(), int64_t{0})}, dtype);
    const Tensor own = backend_->allocate({counts[rank()]}, dtype);
    backend_->fill_bytes(whole, 0);
    reduce_scatter(whole, own, counts, Stream::kMain);
    all_gather(own, whole, counts, Stream::kMain);
    backend_->synchronize();
  }

  /// While the communicator exists, any wait for the GPU may be a wait for another rank.
  distributed::Waiting waiting_;
  std::shared_ptr<Backend> backend_;
  ncclComm_t comm_ = nullptr;
  decltype(&ncclCommDestroy) destroy_ = nullptr;
};

}  // namespace

std::shared_ptr<Communicator> make_nccl_communicator(const std::shared_ptr<Backend>& backend,
                                                     const distributed::ProcessGroup& group) {
  reject_shared_gpus(group);
  return std::make_shared<NcclCommunicator>(backend, group);
}

}  // namespace kiln::cuda
