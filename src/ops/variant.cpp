#include "ops/variant.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/check.h"
#include "core/parse.h"
#include "ops/executor.h"

namespace kiln {
namespace {

int parse_block_size(std::string_view text, std::string_view entry) {
  const int size = parse_exactly<int>(text).value_or(0);
  if (size < 32 || size > 1024 || size % 32 != 0) {
    reject("--kernel {}: a block size is a multiple of 32 from 32 to 1024, not '{}'", entry, text);
  }
  return size;
}

}  // namespace

Tensor Call::scratch(const Shape& shape, DType dtype) {
  return scratch_.emplace_back(executor_.allocate(shape, dtype));
}

bool Variant::handles_all(const std::vector<std::string>& settings) const {
  const auto lists = [this](std::string_view setting) {
    return std::ranges::count(handles, setting) > 0;
  };
  return lists(kPassedOn) || std::ranges::all_of(settings, lists);
}

std::vector<Variant> in_tier(Tier tier, std::vector<Variant> variants) {
  for (Variant& each : variants) each.tier = tier;
  return variants;
}

std::vector<Variant> registered_variants(std::initializer_list<Tier> tiers) {
  const std::vector<std::vector<Variant>> files = Registration<Variant>::by_file();
  std::vector<Variant> found;
  for (const Tier tier : tiers) {
    std::map<std::string_view, const void*> file_of;
    for (const std::vector<Variant>& file : files) {
      for (const Variant& each : file) {
        if (each.tier != tier) continue;
        // Otherwise the linker would decide which of them is preferred.
        if (file_of.emplace(each.op, &file).first->second != &file)
          fail("two files register variants of {} in one tier", each.op);
        found.push_back(each);
      }
    }
  }
  return found;
}

const Variant& find_variant(const std::vector<Variant>& variants, std::string_view op,
                            std::string_view name) {
  std::set<std::string_view> ops;
  std::vector<std::string_view> names;
  for (const Variant& candidate : variants) {
    ops.insert(candidate.op);
    if (candidate.op != op) continue;
    if (candidate.name == name) return candidate;
    names.push_back(candidate.name);
  }
  if (names.empty()) reject("unknown kernel '{}'; the kernels are {}", op, fmt::join(ops, ", "));
  reject("unknown variant '{}' of {}; on this device it has {}", name, op, fmt::join(names, ", "));
}

KernelChoices parse_kernel_choices(const std::vector<std::string>& entries,
                                   const std::vector<Variant>& variants) {
  KernelChoices choices;
  for (const std::string_view entry : entries) {
    const std::size_t equals = entry.find('=');
    if (equals == std::string_view::npos) reject("--kernel {}: expected OP=VARIANT[:BLOCK]", entry);
    const std::string_view value = entry.substr(equals + 1);
    const std::size_t colon = value.find(':');
    const Variant& found = find_variant(variants, entry.substr(0, equals), value.substr(0, colon));
    choices[std::string(found.op)] = {
        std::string(found.name),
        colon == std::string_view::npos ? 0 : parse_block_size(value.substr(colon + 1), entry)};
  }
  return choices;
}

}  // namespace kiln
