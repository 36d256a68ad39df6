#include "llmc/loader.h"

#include <numeric>

#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln::llmc {
namespace {

constexpr uint32_t kSeed = 42;

std::vector<int32_t> counting(int64_t count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

SampleLoader::SampleLoader(std::vector<TokenStream> shards, int64_t sample_tokens, bool shuffle,
                           int rank, int ranks)
    : shards_(std::move(shards)),
      sample_tokens_(sample_tokens),
      rank_(rank),
      ranks_(ranks),
      place_{.shuffles = shuffle, .twister = Twister(kSeed + rank)} {
  if (shuffle) place_.shard_order = counting(std::ssize(shards_));
  rewind();
}

const TokenStream& SampleLoader::shard() const {
  return shards_.at(place_.shuffles ? place_.shard_order.at(place_.shard) : place_.shard);
}

void SampleLoader::rewind() {
  place_.twister.permute(place_.shard_order);
  enter_shard(0);
}

void SampleLoader::enter_shard(int64_t index) {
  place_.shard = index;
  place_.sample = 0;
  if (place_.shuffles) place_.sample_order = counting(samples());
  place_.twister.permute(place_.sample_order);
}

void SampleLoader::next(const Tensor& tokens, const Tensor& targets) {
  sample_before_ = place_.sample;
  const bool leaves_shard = place_.sample + tokens.size() / sample_tokens_ > samples();
  place_before_ = leaves_shard ? std::optional(place_) : std::nullopt;
  for (int64_t first = 0; first < tokens.size(); first += sample_tokens_) {
    read_sample(elements<int32_t>(tokens).subspan(first, sample_tokens_),
                elements<int32_t>(targets).subspan(first, sample_tokens_));
  }
}

void SampleLoader::take_back() {
  if (place_before_) place_ = *place_before_;
  place_.sample = sample_before_;
}

void SampleLoader::read_sample(std::span<int32_t> tokens, std::span<int32_t> targets) {
  if (place_.sample == samples()) {
    if (place_.shard + 1 == std::ssize(shards_)) {
      rewind();
    } else {
      enter_shard(place_.shard + 1);
    }
  }
  const int64_t sample = place_.shuffles ? place_.sample_order[place_.sample] : place_.sample;
  const int64_t first = (sample * ranks_ + rank_) * sample_tokens_;
  shard().read(first, tokens);
  shard().read(first + 1, targets);
  ++place_.sample;
}

void SampleLoader::go_to(LoaderPlace place, const std::string& source) {
  place_ = std::move(place);
  if (place_.shard >= std::ssize(shards_) ||
      (place_.shuffles && place_.shard_order.size() != shards_.size())) {
    reject("{} was saved with {} training shards, and -i now matches {}", source,
           std::max(place_.shard + 1, std::ssize(place_.shard_order)), shards_.size());
  }
  if (place_.sample > samples() ||
      (place_.shuffles && std::ssize(place_.sample_order) != samples())) {
    reject(
        "{} was saved in a shard of {} samples, which now has {}: the data, -b or -t has changed",
        source, std::max(place_.sample, std::ssize(place_.sample_order)), samples());
  }
}

}  // namespace kiln::llmc
