#pragma once

// A module is a shared library of kiln's that needs a large or optional library, such as Arrow,
// MPI or cuBLAS. kiln loads it at first use, and so starts quickly, and without that library.

#include <string>

#include "system/file.h"

namespace kiln {

/// The folder of libkiln.so, where the modules are too.
[[nodiscard]] Path library_folder();

/// The module `libkiln_NAME.so`, whose entry point is the C function `kiln_NAME_module`.
class Module {
 public:
  /// MPI's plug-ins find their library's symbols only if those are global.
  enum class Symbols : uint8_t { kLocal, kGlobal };

  /// Loads the module, if it can. It stays loaded until the process ends.
  explicit Module(const std::string& name, Symbols symbols = Symbols::kLocal);

  [[nodiscard]] bool was_built() const { return was_built_; }
  /// The loader's message, if the module did not load.
  [[nodiscard]] const std::string& error() const { return error_; }
  /// Null if the module did not load.
  template <class Function>
  [[nodiscard]] Function* entry_point() const {
    return reinterpret_cast<Function*>(entry_point_);
  }
  /// A further C function of a module that has loaded.
  [[nodiscard]] void* symbol(const char* name) const;

 private:
  bool was_built_;
  std::string error_;
  void* library_ = nullptr;
  void* entry_point_ = nullptr;
};

}  // namespace kiln
