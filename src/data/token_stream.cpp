#include "data/token_stream.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/host_tensor.h"
#include "data/corpus.h"

namespace kiln {
namespace {

constexpr int64_t kStretch = 1 << 14;

template <class Id>
void widen(const Tensor& bytes, int64_t first, std::span<int32_t> out) {
  std::copy_n(static_cast<const Id*>(bytes.data()) + first, out.size(), out.begin());
}

}  // namespace

TokenStream::TokenStream(const std::vector<Path>& files, const Tokenizer& tokenizer, int64_t vocab,
                         const TextOptions& options)
    : vocab_(vocab) {
  // Texts wait for those that follow them, so that many small ones keep all threads busy.
  std::vector<Path> texts;
  const auto encode_waiting = [&] {
    encode_files(texts, tokenizer, options,
                 [&](std::span<const int32_t> tokens, const std::string& source) {
                   append_copy(tokens, tokenizer.vocab(), source);
                 });
    texts.clear();
  };
  // A process can hold only so many mappings.
  const bool may_map = tokenizer.is_bytes() && !options.special_tokens && files.size() <= 1024;
  for (const Path& path : files) {
    if (is_shard(path)) {
      encode_waiting();
      append(read_shard(MappedFile(path)), path);
    } else if (const Tensor text = may_map ? map_if_clean(path, options) : Tensor()) {
      encode_waiting();
      append_copy(std::array{tokenizer.end_of_text()}, tokenizer.vocab(), path);
      append({text}, path);
    } else {
      texts.push_back(path);
    }
  }
  encode_waiting();
  check_opening(kCheckedAtOnce);
}

TokenStream::TokenStream(const MappedFile& shard, int64_t vocab) : vocab_(vocab) {
  append(read_shard(shard), shard.name());
}

TokenStream::TokenStream(const Tensor& tokens, int64_t vocab) : vocab_(vocab) {
  append({tokens, size_of(DType::kI32)}, "tokens");
}

void TokenStream::append(const StoredTokens& ids, const std::string& source) {
  const bool continues = !segments_.empty() && segments_.back().source == source;
  segments_.push_back(
      {size_, ids, source,
       continues ? segments_.back().start_in_source + segments_.back().ids.size() : 0});
  size_ += ids.size();
}

void TokenStream::append_copy(std::span<const int32_t> tokens, int64_t vocab,
                              const std::string& source) {
  const int64_t width = vocab > 1 << 16 ? 4 : 2;
  const Tensor copy = host_tensor({std::ssize(tokens), width}, DType::kU8);
  if (width == 2) std::copy(tokens.begin(), tokens.end(), static_cast<uint16_t*>(copy.data()));
  if (width == 4) std::copy(tokens.begin(), tokens.end(), static_cast<int32_t*>(copy.data()));
  append({copy, width}, source);
}

TokenStream TokenStream::slice(int64_t first, int64_t count) const {
  TokenStream part = *this;
  part.first_ += first;
  part.size_ = count;
  return part;
}

const TokenStream::Segment& TokenStream::segment_at(int64_t place) const {
  return *std::prev(
      std::upper_bound(segments_.begin(), segments_.end(), place,
                       [](int64_t wanted, const Segment& s) { return wanted < s.start; }));
}

void TokenStream::read_unchecked(int64_t first, std::span<int32_t> out) const {
  if (first < 0 || first + std::ssize(out) > size_) {
    fail("tokens {} to {} lie outside a stream of {}", first, first + std::ssize(out), size_);
  }
  for (int64_t at = first_ + first; !out.empty();) {
    const Segment& segment = segment_at(at);
    const StoredTokens& ids = segment.ids;
    const int64_t offset = at - segment.start;
    const std::span<int32_t> part = out.first(std::min(std::ssize(out), ids.size() - offset));
    if (ids.width == 1) widen<uint8_t>(ids.bytes, offset, part);
    if (ids.width == 2) widen<uint16_t>(ids.bytes, offset, part);
    if (ids.width == 4) widen<int32_t>(ids.bytes, offset, part);
    at += std::ssize(part);
    out = out.subspan(part.size());
  }
}

void TokenStream::read(int64_t first, std::span<int32_t> out) const {
  read_unchecked(first, out);
  uint32_t largest = 0;
  for (const int32_t id : out) largest = std::max(largest, static_cast<uint32_t>(id));
  if (std::cmp_less(largest, vocab_)) return;
  const auto bad =
      std::find_if(out.begin(), out.end(), [&](int32_t id) { return id < 0 || id >= vocab_; });
  const int64_t place = first_ + first + (bad - out.begin());
  const Segment& segment = segment_at(place);
  reject("{}: token {} has the id {}, and the model's vocabulary ends at {}", segment.source,
         segment.start_in_source + place - segment.start, static_cast<uint32_t>(*bad), vocab_ - 1);
}

void TokenStream::check_opening(int64_t count) const {
  std::vector<int32_t> stretch(kStretch);
  for (int64_t first = 0; first < std::min(size_, count); first += kStretch) {
    read(first, std::span(stretch).first(std::min(kStretch, size_ - first)));
  }
}

uint32_t TokenStream::fingerprint() const {
  constexpr int64_t kSampledStretches = 1024;
  const int64_t stride = size_ <= kCheckedAtOnce ? kStretch : size_ / kSampledStretches;
  std::vector<int32_t> stretch(kStretch);
  uint32_t sum = 0;
  for (int64_t first = 0; first < size_; first += stride) {
    const std::span<int32_t> part = std::span(stretch).first(std::min(kStretch, size_ - first));
    read_unchecked(first, part);
    sum = crc32_of(bytes_of(part), sum);
  }
  return sum;
}

}  // namespace kiln
