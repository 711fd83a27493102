#include "system/cgroups.hpp"

#include "base/text.hpp"
#include "system/system_file.hpp"

namespace gpucheck {

// A line of /proc/self/cgroup is "4:memory:/path" in v1 and "0::/path" in v2. A container may have only its own cgroup
// mounted, as the root, which the loop over the ancestors also reaches.
std::vector<Cgroup> list_enclosing_cgroups(const fs::path& root, std::string_view controller) {
  std::vector<Cgroup> cgroups;
  for (const std::string& line : split_nonempty_lines(read_system_file(root / "proc/self/cgroup"))) {
    const auto fields = split_text(line, ":");
    if (fields.size() < 3) continue;
    const std::string_view controllers = fields[1];
    if (!controllers.empty() && !contains(controllers, controller)) continue;
    const fs::path mount = root / "sys/fs/cgroup" / controllers;
    for (fs::path path = line.substr(fields[2].data() - line.data());; path = path.parent_path()) {
      cgroups.push_back({path, mount / path.relative_path(), controllers.empty()});
      if (!path.has_relative_path()) break;
    }
  }
  return cgroups;
}

}  // namespace gpucheck
