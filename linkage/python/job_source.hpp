// Determines which modules a job uses, from its script and the local modules that the script imports.
#pragma once

#include <map>
#include <string>

#include "linkage/file_tree.hpp"

namespace gpucheck {

enum class ModuleUse {
  none,
  conditional,  // Under `if` or `try`, or in a function of another file than the script.
  certain,
};

struct JobSource {
  /// Maps each dotted name, and each of its prefixes, to its use. "torch.compile" counts as a module.
  std::map<std::string, ModuleUse, std::less<>> modules;
  bool has_cuda_sources = false;  // The source refers to CUDA code that it can pass to torch.utils.cpp_extension.

  [[nodiscard]] ModuleUse get_use(std::string_view module) const;
  void add_use(std::string_view module, ModuleUse use);
};

/// Reads `script` and at most 256 modules below its directory.
[[nodiscard]] JobSource read_job_source(FileTree& files, const std::string& script);

}  // namespace gpucheck
