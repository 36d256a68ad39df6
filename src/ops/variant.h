#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/registry.h"
#include "ops/op.h"

namespace kiln {

class Backend;
class Executor;

/// A device's queues. Weight gradients take the side stream, where they fill the main stream's
/// gaps. The third carries gradients to other ranks.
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
  kAutomatic,   ///< Tried in order when the user names none.
  kLastResort,  ///< As kAutomatic, but so slow that taking it gets a notice.
  kOnRequest,   ///< For comparison, or not deterministic.
};

/// Where a variant runs. A GPU prefers its tiers in this order, and all devices end with the last.
enum class Tier : uint8_t {
  kCpu,
  kHopper,
  kLibrary,  ///< cuBLASLt and cuDNN.
  kGeneric,  ///< kiln's own kernels for any GPU.
  kUnfused,  ///< The plain definition of a fused op, made of other ops.
};

/// Stands for all settings, in a variant that hands them to other ops without looking at them.
inline constexpr std::string_view kPassedOn = "*";

/// A named way to run one op.
struct Variant {
  std::string_view op;
  std::string_view name;
  /// The settings that it honours, as `Op::settings` spells them. It is never given an op with any
  /// other, so a field that is added to an op cannot be ignored by the kernels that came before.
  std::vector<std::string_view> handles;
  Use use;
  std::function<bool(Call&, const Op&)> kernel;
  Tier tier = Tier::kGeneric;

  [[nodiscard]] bool handles_all(const std::vector<std::string>& settings) const;
  /// Returns false if the variant declines the op.
  [[nodiscard]] bool run(Call& call, const Op& given) const {
    return handles_all(given.settings()) && kernel(call, given);
  }
};

/// `Context` is Call, or a back end's own view of one.
template <class Context, class TypedOp>
Variant variant(std::string_view name, bool (*function)(Context&, const TypedOp&),
                std::initializer_list<std::string_view> handles = {}, Use use = Use::kAutomatic) {
  return {TypedOp::kName, name, handles, use, [function](Call& call, const Op& op) {
            std::conditional_t<std::is_same_v<Context, Call>, Call&, Context> context(call);
            return function(context, op.get<TypedOp>());
          }};
}

/// Each kernel file ends by registering its variants, in its order of preference.
[[nodiscard]] std::vector<Variant> in_tier(Tier tier, std::vector<Variant> variants);

/// The registered variants of these tiers, in order of preference.
[[nodiscard]] std::vector<Variant> registered_variants(std::initializer_list<Tier> tiers);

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
