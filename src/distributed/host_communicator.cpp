#include "distributed/host_communicator.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/host_tensor.h"
#include "distributed/heartbeat.h"
#include "distributed/transport.h"

namespace kiln::distributed {
namespace {

class HostCommunicator final : public GroupCommunicator {
 public:
  explicit HostCommunicator(const ProcessGroup& group)
      : GroupCommunicator(group), transport_(&group.transport()) {}

  void reduce_scatter(const Tensor& whole, const Tensor& own, const Counts& counts,
                      Stream /*stream*/) override {
    check_parts(whole, own, counts);
    const Tensor terms = with_dtype(whole, DType::kF32);
    const Tensor sums = own.size() > 0 ? with_dtype(own, DType::kF32) : Tensor();
    in_chunks(counts, 1, [&](int64_t first, int64_t own_first, const std::vector<int>& parts) {
      transport_->reduce_scatter(terms.as<float>() + first, sums.as<float>() + own_first, parts);
    });
    if (own.size() > 0 && sums.data() != own.data()) convert_on_host(sums, own);
  }

  void all_gather(const Tensor& own, const Tensor& whole, const Counts& counts,
                  Stream /*stream*/) override {
    check_parts(whole, own, counts);
    in_chunks(counts, size_of(whole.dtype()),
              [&](int64_t first, int64_t own_first, const std::vector<int>& parts) {
                transport_->all_gather(static_cast<const char*>(own.data()) + own_first,
                                       static_cast<char*>(whole.data()) + first, parts);
              });
  }

 private:
  /// Cuts a collective into chunks, which keeps MPI's counts within an int and the mesh's buffers
  /// small. For each chunk, `move` gets its offset in the whole tensor, its offset in this rank's
  /// part, and each rank's share of it. All three are counts of elements, multiplied by `width`.
  template <class Move>
  void in_chunks(const Counts& counts, int64_t width, const Move& move) const {
    constexpr int64_t kChunk = 1 << 20;
    const int64_t size = std::accumulate(counts.begin(), counts.end(), int64_t{0});
    int64_t own_first = 0;
    for (int64_t first = 0; first < size; first += kChunk) {
      const auto within = [&](int64_t at) { return std::clamp(at, first, first + kChunk); };
      std::vector<int> parts;
      int64_t start = 0;
      for (const int64_t count : counts) {
        parts.push_back(static_cast<int>(width * (within(start + count) - within(start))));
        start += count;
      }
      const Waiting waiting;
      move(width * first, own_first, parts);
      own_first += parts[rank()];
    }
  }

  Transport* transport_;
};

}  // namespace

void GroupCommunicator::check_parts(const Tensor& whole, const Tensor& own,
                                    const Counts& counts) const {
  if (std::ssize(counts) != ranks() ||
      whole.size() != std::accumulate(counts.begin(), counts.end(), int64_t{0}) ||
      own.size() != counts[rank()] || (own.size() > 0 && own.dtype() != whole.dtype())) {
    fail("rank {} of {} cannot exchange {} {} as its part of {} {}", rank(), ranks(),
         to_string(own.dtype()), to_string(own.shape()), to_string(whole.dtype()),
         to_string(whole.shape()));
  }
}

std::shared_ptr<Communicator> make_host_communicator(const ProcessGroup& group) {
  return std::make_shared<HostCommunicator>(group);
}

}  // namespace kiln::distributed
