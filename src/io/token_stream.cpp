#include "io/token_stream.h"

#include <algorithm>

#include "core/check.h"
#include "core/host_tensor.h"
#include "io/text.h"

namespace kiln {
namespace {

constexpr int32_t kShardMagic = 20240520;
/// Ids that are checked at once, so that the wrong data for a model fails before any work is done.
constexpr int64_t kCheckedAtOpen = 1 << 22;

template <class Id>
void widen(const Tensor& bytes, int64_t first, std::span<int32_t> out) {
  std::copy_n(static_cast<const Id*>(bytes.data()) + first, out.size(), out.begin());
}

}  // namespace

bool is_shard(const MappedFile& file) {
  return magic_of(file) == kShardMagic || file.name().ends_with(".bin");
}

TokenStream::TokenStream(const std::vector<Path>& files, const Tokenizer& tokenizer, int64_t vocab)
    : vocab_(vocab) {
  for (const Path& path : files) {
    const MappedFile file(path);
    if (is_shard(file)) {
      append_shard(file);
    } else {
      append_text(file, tokenizer);
    }
  }
  std::vector<int32_t> opening(std::min(size_, kCheckedAtOpen));
  read(0, opening);
}

TokenStream::TokenStream(const Tensor& tokens, int64_t vocab) : vocab_(vocab) {
  append(tokens, size_of(DType::kI32), "tokens");
}

void TokenStream::append(const Tensor& bytes, int64_t width, std::string source) {
  segments_.push_back({size_, bytes, width, std::move(source)});
  size_ += segments_.back().size();
}

void TokenStream::append_shard(const MappedFile& file) {
  const LlmcHeader header = LlmcHeader::read(file, kShardMagic, "an llm.c token shard");
  if (header.version() != 1) {
    reject("{} is a shard of version {}; expected 1", file.name(), header.version());
  }
  const int64_t count = header.words[2];
  const int64_t expected = LlmcHeader::kBytes + 2 * count;
  if (count < 1 || file.size() != expected) {
    reject("{}: its header counts {} tokens, so expected {} bytes and at least one token; found {}",
           file.name(), count, expected, file.size());
  }
  append(file.view(LlmcHeader::kBytes, {count, 2}, DType::kU8), 2, file.name());
}

void TokenStream::append_text(const MappedFile& file, const Tokenizer& tokenizer) {
  if (!tokenizer.is_bytes()) {
    reject("{} is not a token shard, and text can be encoded only by --tokenizer bytes",
           file.name());
  }
  const Tensor text = read_text(file);
  if (!text) return;
  const Tensor boundary = host_tensor({1}, DType::kI32);
  *boundary.as<int32_t>() = tokenizer.end_of_text();
  append(boundary, size_of(DType::kI32), file.name());
  append(text, 1, file.name());
}

TokenStream TokenStream::slice(int64_t first, int64_t count) const {
  TokenStream part = *this;
  part.first_ += first;
  part.size_ = count;
  return part;
}

void TokenStream::read(int64_t first, std::span<int32_t> out) const {
  if (first < 0 || first + std::ssize(out) > size_) {
    fail("tokens {} to {} lie outside a stream of {}", first, first + std::ssize(out), size_);
  }
  for (int64_t at = first_ + first; !out.empty();) {
    const Segment& segment = *std::prev(
        std::upper_bound(segments_.begin(), segments_.end(), at,
                         [](int64_t place, const Segment& s) { return place < s.start; }));
    const int64_t offset = at - segment.start;
    const std::span<int32_t> part = out.first(std::min(std::ssize(out), segment.size() - offset));
    if (segment.width == 1) widen<uint8_t>(segment.bytes, offset, part);
    if (segment.width == 2) widen<uint16_t>(segment.bytes, offset, part);
    if (segment.width == 4) widen<int32_t>(segment.bytes, offset, part);
    const auto bad =
        std::find_if(part.begin(), part.end(), [&](int32_t id) { return id < 0 || id >= vocab_; });
    if (bad != part.end()) {
      reject("{}: token {} has the id {}, and the model's vocabulary ends at {}", segment.source,
             offset + (bad - part.begin()), *bad, vocab_ - 1);
    }
    at += std::ssize(part);
    out = out.subspan(part.size());
  }
}

}  // namespace kiln
