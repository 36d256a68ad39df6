#include "system/module.h"

#include <dlfcn.h>

namespace kiln {

Path library_folder() {
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&library_folder), &own);
  return Path(own.dli_fname).parent_path();
}

Module::Module(const std::string& name, Symbols symbols) {
  const Path path = library_folder() / ("libkiln_" + name + ".so");
  was_built_ = std::filesystem::exists(path);
  const int scope = symbols == Symbols::kGlobal ? RTLD_GLOBAL : RTLD_LOCAL;
  library_ = dlopen(path.c_str(), RTLD_NOW | scope);
  if (library_ != nullptr) entry_point_ = symbol(("kiln_" + name + "_module").c_str());
  if (entry_point_ == nullptr) error_ = dlerror();
}

void* Module::symbol(const char* name) const { return dlsym(library_, name); }

}  // namespace kiln
