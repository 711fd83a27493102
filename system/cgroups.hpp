// The cgroups (v1 or v2) that contain this process.
#pragma once

#include <vector>

#include "base/files.hpp"

namespace gpucheck {

struct Cgroup {
  std::string path;    // As in /proc/self/cgroup.
  fs::path directory;  // Under /sys/fs/cgroup. It may not exist in a container.
  bool is_v2 = false;
};

/// Returns this process's cgroup and its ancestors, in each hierarchy that can have `controller`.
[[nodiscard]] std::vector<Cgroup> list_enclosing_cgroups(const fs::path& root, std::string_view controller);

}  // namespace gpucheck
