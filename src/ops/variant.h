#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "ops/op.h"

namespace kiln {

class Backend;
class Executor;

/// A device's queues. Weight gradients take the side lane, where they fill the main lane's gaps.
/// The third carries gradients to other ranks.
enum class Stream : uint8_t { kMain, kSide, kExchange };

/// One use of a variant. A variant that cannot do an op returns false before it queues anything. On
/// a dry call it decides and takes its scratch as usual, but touches no memory.
class Call {
 public:
  Call(Executor& executor, Stream stream, bool dry, int block_size)
      : executor_(executor), stream_(stream), dry_(dry), block_size_(block_size) {}

  [[nodiscard]] Executor& executor() const { return executor_; }
  [[nodiscard]] Stream stream() const { return stream_; }
  [[nodiscard]] bool dry() const { return dry_; }

  /// The threads per block that the user asked for, or else `preferred`.
  [[nodiscard]] int block_size(int preferred) {
    took_block_size_ = true;
    return block_size_ > 0 ? block_size_ : preferred;
  }
  [[nodiscard]] bool took_block_size() const { return took_block_size_; }

  /// Uninitialised memory that lasts until the op has run.
  [[nodiscard]] Tensor scratch(const Shape& shape, DType dtype = DType::kF32);
  [[nodiscard]] const std::vector<Tensor>& held_scratch() const { return scratch_; }

 private:
  Executor& executor_;
  Stream stream_;
  bool dry_;
  int block_size_;
  bool took_block_size_ = false;
  std::vector<Tensor> scratch_;
};

enum class Use : uint8_t {
  kAutomatic,  ///< Tried in order when the user names none.
  kOnRequest,  ///< For comparison, or not deterministic.
  kUnfused,    ///< Automatic, and made of other ops.
};

/// A named way to run one op.
struct Variant {
  std::string_view op;
  std::string_view name;
  Use use;
  std::function<bool(Call&, const Op&)> run;
};

/// `Context` is Call, or a back end's own view of one.
template <class Context, class TypedOp>
Variant variant(std::string_view name, bool (*function)(Context&, const TypedOp&),
                Use use = Use::kAutomatic) {
  return {TypedOp::kName, name, use, [function](Call& call, const Op& op) {
            std::conditional_t<std::is_same_v<Context, Call>, Call&, Context> context(call);
            return function(context, std::get<TypedOp>(op));
          }};
}

/// Adds the fused ops' plain definitions, which serve where no kernel does.
[[nodiscard]] std::vector<Variant> with_unfused(std::vector<Variant> variants);

struct KernelChoice {
  std::string variant;
  int block_size = 0;  ///< 0 leaves it to the variant.
};
/// By op name.
using KernelChoices = std::map<std::string, KernelChoice, std::less<>>;

/// Reads OP=VARIANT[:BLOCK] entries. An unknown name gets a list of the known ones.
[[nodiscard]] KernelChoices parse_kernel_choices(const std::vector<std::string>& entries,
                                                 const std::vector<Variant>& variants);

/// The variant of that name, or an InputError that lists the known ones.
[[nodiscard]] const Variant& find_variant(const std::vector<Variant>& variants, std::string_view op,
                                          std::string_view name);

}  // namespace kiln
