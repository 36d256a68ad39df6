#pragma once

#include <map>
#include <memory>
#include <optional>

#include "model/weight_source.h"
#include "system/file.h"

namespace kiln {

inline constexpr const char* kAdapterBaseName = "adapter_base.json";

/// Returns the base that an adapter's config names, or "" if it names none. A run's own copy of its
/// base is found beside the adapter, wherever the run has moved.
[[nodiscard]] std::string base_named_by(const Path& adapter);
/// Returns the name for a run's copy of the model in `folder`, which kiln wrote: base_ and a
/// checksum. So a folder of that name always holds that model.
[[nodiscard]] std::string name_for_base_copy(const Path& folder);
[[nodiscard]] bool is_base_copy(const Path& folder);

/// What an adapter knows of the model that it was trained on. On any other it would give wrong
/// answers with no sign of it.
struct AdapterBase {
  std::string
      name{};  ///< A hub id with its commit, an absolute path, or the shape of a fresh model.
  std::string shape{};  ///< Empty if nothing is known but the name.
  uint64_t seed = 0;    ///< Of a fresh model.
  bool is_nf4 = false;  ///< The adapter was trained on the base as `--quantize nf4` rounds it.
  /// By `Parameter::name`. Copies share it, so that it holds all that any of them has seen.
  std::shared_ptr<std::map<std::string, uint32_t>> checksums =
      std::make_shared<std::map<std::string, uint32_t>>();
  /// Set if the base belongs to another run, which may remove it: the name for a copy of the base,
  /// and a function that makes the copy in a given folder.
  std::string copy_name{};
  std::function<void(const Path&)> write_copy{};

  /// Returns the base that the adapters of this run are to name. If the base needs a copy, that is
  /// the copy in the run's folder, which the first call makes.
  [[nodiscard]] AdapterBase kept_in(const Path& run) const;

  /// From an adapter's folder. Only kiln's own adapters have more than the name.
  [[nodiscard]] static AdapterBase read(const Path& folder, std::string name);
  void write(const Path& folder) const;

  /// The same weights. Each tensor that is read has its checksum noted, or compared if one is
  /// known.
  [[nodiscard]] WeightSource watching(WeightSource base) const;
  [[noreturn]] void reject_change(const std::string& what) const;
};

}  // namespace kiln
