// Reads the name, version and requirements of an installed distribution from its .dist-info or .egg-info.
#pragma once

#include <set>
#include <string>

#include "linkage/python/python_environment.hpp"

namespace gpucheck {

/// `metadata_path` is a .dist-info, .egg-info or EGG-INFO. Its file name provides what the metadata lacks.
[[nodiscard]] Distribution read_distribution(FileTree& files, const std::string& metadata_path);

/// Returns the dotted names of the modules that the RECORD of `package` lists.
[[nodiscard]] std::set<std::string> list_recorded_modules(FileTree& files, const Distribution& package);

/// Returns whether `module` is the conventional top-level module of the distribution with the normalized `name`.
[[nodiscard]] bool is_conventional_module(std::string_view module, const std::string& name);

}  // namespace gpucheck
