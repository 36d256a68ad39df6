#include "data/token_stream.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/check.h"
#include "data/input.h"
#include "data/shard_tokenizer.h"
#include "data/token_cache.h"

namespace kiln {
namespace {

constexpr int64_t kStretch = 1 << 14;

void check_range(int64_t first, int64_t count, int64_t size) {
  if (first < 0 || count < 0 || first + count > size)
    fail("tokens {} to {} lie outside a stream of {}", first, first + count, size);
}

}  // namespace

TokenStream::TokenStream(const std::vector<Path>& files, const Tokenizer& tokenizer, int64_t vocab,
                         const TextOptions& options)
    : vocab_(vocab) {
  // Shards are opened first, since their faults show at once and encoding may take long.
  std::vector<Path> shards;
  std::vector<Path> texts;
  std::vector<std::shared_ptr<const TokenStore>> stores;
  for (const Path& path : files) {
    stores.push_back(is_shard(path) ? read_shard(MappedFile(path), options) : nullptr);
    (stores.back() ? shards : texts).push_back(path);
  }
  check_tokenizer_of(shards, tokenizer, options.rules);
  const EncodedText text =
      texts.empty() ? EncodedText() : encode_or_reuse(texts, tokenizer, options);
  auto count = text.counts.begin();
  int64_t start_in_text = 0;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (stores[i]) {
      append({stores[i], 0, stores[i]->size(), files[i]});
    } else {
      append({text.tokens, start_in_text, *count, input_name(files[i])});
      start_in_text += *count++;
    }
  }
  check_opening(kCheckedAtOnce);
}

TokenStream::TokenStream(const MappedFile& shard, int64_t vocab) : vocab_(vocab) {
  const std::shared_ptr<const TokenStore> store = read_shard(shard);
  append({store, 0, store->size(), shard.name()});
}

TokenStream::TokenStream(const Tensor& tokens, int64_t vocab) : vocab_(vocab) {
  append({std::make_shared<TensorStore>(tokens, sizeof(int32_t)), 0, tokens.size(), "tokens"});
}

void TokenStream::append(Segment segment) {
  segment.start = std::exchange(size_, size_ + segment.size);
  segments_.push_back(std::move(segment));
}

TokenStream TokenStream::join(const std::vector<TokenStream>& streams) {
  TokenStream joined;
  for (const TokenStream& stream : streams) {
    joined.vocab_ = std::max(joined.vocab_, stream.vocab_);
    for (const Segment& segment : stream.segments_) joined.append(segment);
  }
  return joined;
}

std::vector<int64_t> TokenStream::file_sizes() const {
  std::vector<int64_t> sizes(segments_.size());
  std::transform(segments_.begin(), segments_.end(), sizes.begin(), std::mem_fn(&Segment::size));
  return sizes;
}

TokenStream TokenStream::slice(int64_t first, int64_t count) const {
  check_range(first, count, size_);
  TokenStream part;
  part.vocab_ = vocab_;
  while (part.size_ < count) {
    Segment segment = segment_at(first + part.size_);
    const int64_t skipped = first + part.size_ - segment.start;
    segment.start_in_store += skipped;
    segment.start_in_source += skipped;
    segment.size = std::min(segment.size - skipped, count - part.size_);
    part.append(std::move(segment));
  }
  return part;
}

const TokenStream::Segment& TokenStream::segment_at(int64_t place) const {
  return *std::prev(
      std::upper_bound(segments_.begin(), segments_.end(), place,
                       [](int64_t wanted, const Segment& s) { return wanted < s.start; }));
}

void TokenStream::read_unchecked(int64_t first, std::span<int32_t> out) const {
  check_range(first, std::ssize(out), size_);
  while (!out.empty()) {
    const Segment& segment = segment_at(first);
    const int64_t offset = first - segment.start;
    const std::span<int32_t> part = out.first(std::min(std::ssize(out), segment.size - offset));
    segment.store->read(segment.start_in_store + offset, part);
    first += std::ssize(part);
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
  const int64_t place = first + (bad - out.begin());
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
