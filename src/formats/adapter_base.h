#pragma once

#include <map>
#include <memory>
#include <optional>

#include "model/weight_source.h"
#include "system/file.h"

namespace kiln {

inline constexpr const char* kAdapterBaseName = "adapter_base.json";

/// What an adapter knows of the model that it was trained on. On any other it would give wrong
/// answers with no sign of it.
struct AdapterBase {
  std::string name{};   ///< A hub id, an absolute path, or the shape of a fresh model.
  std::string shape{};  ///< Empty if nothing is known but the name.
  uint64_t seed = 0;    ///< Of a fresh model.
  /// By `Parameter::name`. Copies share it, so that it holds all that any of them has seen.
  std::shared_ptr<std::map<std::string, uint32_t>> checksums =
      std::make_shared<std::map<std::string, uint32_t>>();

  /// From an adapter's folder. Only kiln's own adapters have more than the name.
  [[nodiscard]] static AdapterBase read(const Path& folder, std::string name);
  void write(const Path& folder) const;

  /// The same weights. Each tensor that is read has its checksum noted, or compared if one is
  /// known.
  [[nodiscard]] WeightSource watching(WeightSource base) const;
  [[noreturn]] void reject_change(const std::string& what) const;
};

}  // namespace kiln
