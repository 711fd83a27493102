#include "system/task_limits.hpp"

#include "base/text.hpp"
#include "system/cgroups.hpp"
#include "system/system_file.hpp"

namespace gpucheck {

std::vector<TaskLimit> read_task_limits(const fs::path& root) {
  const auto read_count = [](const fs::path& path) { return parse_number<std::int64_t>(read_system_file(path)); };
  std::vector<TaskLimit> limits;
  for (const Cgroup& cgroup : list_enclosing_cgroups(root, "pids")) {
    const auto max_count = read_count(cgroup.directory / "pids.max");
    if (!max_count) continue;
    limits.push_back(
        {TaskLimitSource::cgroup, *max_count, read_count(cgroup.directory / "pids.current").value_or(0), cgroup.path});
  }
  const std::int64_t host_task_count = count_host_tasks(root);
  if (const auto max_count = read_count(root / "proc/sys/kernel/threads-max"))
    limits.push_back({TaskLimitSource::threads_max, *max_count, host_task_count});
  if (const auto max_count = read_count(root / "proc/sys/kernel/pid_max"))
    limits.push_back({TaskLimitSource::pid_max, *max_count, host_task_count});
  return limits;
}

// /proc/loadavg is "0.20 0.18 0.12 1/80 11206", where 80 is the number of tasks.
std::int64_t count_host_tasks(const fs::path& root) {
  const std::string content = read_system_file(root / "proc/loadavg");
  const auto fields = split_text(content, " /");
  return fields.size() < 5 ? 0 : parse_number<std::int64_t>(fields[4]).value_or(0);
}

std::int64_t count_user_tasks(const fs::path& root, uid_t user_id) {
  std::int64_t task_count = 0;
  for (const fs::path& directory : list_system_directory(root / "proc")) {
    if (!parse_number<int>(directory.filename().string())) continue;
    if (read_system_field(directory / "status", "Uid").starts_with(fmt::format("{}\t", user_id)))
      task_count += parse_number<std::int64_t>(read_system_field(directory / "status", "Threads")).value_or(0);
  }
  return task_count;
}

}  // namespace gpucheck
