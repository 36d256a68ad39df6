#include "data/holdout.h"

namespace kiln {
namespace {

/// Divides `count` among the parts by their sizes. Rounding the running sums keeps the total exact.
std::vector<int64_t> proportional_shares(const std::vector<TokenStream>& parts, int64_t count) {
  __extension__ using Product = __int128;
  const int64_t total = std::max<int64_t>(total_size(parts), 1);
  std::vector<int64_t> shares;
  int64_t passed = 0;
  int64_t given = 0;
  for (const TokenStream& part : parts) {
    passed += part.size();
    shares.push_back(static_cast<int64_t>(Product{std::min(count, total)} * passed / total) -
                     given);
    given += shares.back();
  }
  return shares;
}

}  // namespace

std::vector<TokenStream> parts_of(const TokenStream& stream, int64_t most) {
  std::vector<TokenStream> parts;
  int64_t start = 0;
  int64_t end = 0;
  int64_t current = 0;
  for (const int64_t size : stream.file_sizes()) {
    if (size == 0) continue;
    // A file belongs to the part in which its middle would lie if all parts had the same length.
    const int64_t part = (end + size / 2) * most / stream.size();
    if (std::exchange(current, part) != part && end > start) {
      parts.push_back(stream.slice(start, end - start));
      start = end;
    }
    end += size;
  }
  parts.push_back(stream.slice(start, end - start));
  return parts;
}

Holdout hold_out(const std::vector<TokenStream>& parts, int64_t count) {
  const std::vector<int64_t> shares = proportional_shares(parts, count);
  std::vector<TokenStream> kept;
  std::vector<TokenStream> held_out;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    kept.push_back(parts[i].slice(0, parts[i].size() - shares[i]));
    held_out.push_back(parts[i].slice(kept.back().size(), shares[i]));
  }
  return {TokenStream::join(kept), held_out};
}

TokenStream openings_of(const std::vector<TokenStream>& parts, int64_t count) {
  const std::vector<int64_t> shares = proportional_shares(parts, count);
  std::vector<TokenStream> openings(parts.size());
  for (std::size_t i = 0; i < parts.size(); ++i) openings[i] = parts[i].slice(0, shares[i]);
  return TokenStream::join(openings);
}

std::vector<int32_t> sample_of(const TokenStream& stream) {
  constexpr int64_t kMostParts = 16;
  constexpr int64_t kMostTokens = 1 << 22;
  const TokenStream sample = openings_of(parts_of(stream, kMostParts), kMostTokens);
  std::vector<int32_t> ids(sample.size());
  sample.read(0, ids);
  return ids;
}

int64_t total_size(const std::vector<TokenStream>& streams) {
  int64_t total = 0;
  for (const TokenStream& stream : streams) total += stream.size();
  return total;
}

}  // namespace kiln
