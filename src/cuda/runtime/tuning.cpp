#include "cuda/runtime/tuning.h"

#include <unistd.h>

#include <algorithm>

#include <fstream>

#include "core/check.h"
#include "system/environment.h"
#include "system/log.h"

namespace kiln::cuda {
namespace {

namespace fs = std::filesystem;

constexpr int kFormatVersion = 1;

}  // namespace

Tuning::Tuning(const std::string& platform, const std::string& file, bool file_is_optional)
    : header_(fmt::format("kiln-tuning {} {}", kFormatVersion, platform)) {
  std::string name = header_;
  std::replace_if(name.begin(), name.end(), [](unsigned char c) { return isalnum(c) == 0; }, '-');
  cache_ = user_cache_folder() / "kiln" / (name + ".txt");
  if (!file.empty()) {
    const std::optional<Choices> given = read(file);
    if (!given && !file_is_optional)
      reject("--tuning {}: expected a tuning file that starts with '{}'", file, header_);
    known_ = given.value_or(Choices());
  }
  known_.merge(read(cache_).value_or(Choices()));
}

std::optional<Tuning::Choices> Tuning::read(const fs::path& path) const {
  std::ifstream file(path);
  std::string line;
  if (!std::getline(file, line) || line != header_) return std::nullopt;
  Choices choices;
  for (std::string shape; file >> shape;) {
    if (!(file >> choices[shape])) return std::nullopt;
  }
  return choices;
}

std::string Tuning::format(const Choices& choices) const {
  std::string text = header_ + "\n";
  for (const auto& [shape, candidate] : choices) text += fmt::format("{} {}\n", shape, candidate);
  return text;
}

std::optional<std::size_t> Tuning::find(const std::string& shape) const {
  const auto found = known_.find(shape);
  return found == known_.end() ? std::nullopt : std::optional(found->second);
}

void Tuning::use(const std::string& shape, std::size_t candidate) {
  if (find(shape) != candidate) unsaved_[shape] = candidate;
  known_[shape] = used_[shape] = candidate;
}

void Tuning::save() {
  if (unsaved_.empty()) return;
  // Another process may have added choices since this one read the cache.
  unsaved_.merge(read(cache_).value_or(Choices()));
  std::error_code error;
  fs::create_directories(cache_.parent_path(), error);
  const fs::path partial = fmt::format("{}.{}.partial", cache_.string(), getpid());
  const bool written = static_cast<bool>(std::ofstream(partial) << format(unsaved_) << std::flush);
  if (written) fs::rename(partial, cache_, error);
  if (!written || error) {
    fs::remove(partial, error);
    notice_once(fmt::format("cannot write {}, so the next run will time its matmuls again",
                            cache_.string()));
  }
  unsaved_.clear();
}

}  // namespace kiln::cuda
