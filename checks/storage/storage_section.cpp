#include "checks/storage/storage_section.hpp"

#include <map>

namespace gpucheck {
namespace {

DirectoryRow make_directory_row(const TestedDirectory& directory, int rank) {
  const DirectoryState& state = directory.state;
  DirectoryRow row{.kind = directory.kind,
                   .path = directory.path,
                   .rank = rank,
                   .mount_point = state.mount.point,
                   .file_system = state.mount.type,
                   .required_bytes = directory.required_bytes};
  if (!directory.variable.empty()) row.variable = directory.variable;
  if (!state.resolved_path.empty()) row.exists = state.missing_level_count == 0;
  if (state.space.bytes) row.available_bytes = state.space.bytes->available;
  if (state.space.inodes) row.available_inodes = state.space.inodes->available;
  return row;
}

}  // namespace

std::vector<DirectoryRow> make_directory_rows(const std::vector<StorageGroup>& groups) {
  std::map<std::pair<DirectoryKind, int>, DirectoryRow> rows_by_key;
  for (const StorageGroup& group : groups) {
    std::map<DirectoryKind, int> counts;
    for (const TestedDirectory& directory : group.directories) {
      const auto [entry, is_new] = rows_by_key.try_emplace({directory.kind, counts[directory.kind]++});
      const std::optional<Capacity>& bytes = directory.state.space.bytes;
      if (is_new || (bytes && bytes->available < entry->second.available_bytes.value_or(INT64_MAX)))
        entry->second = make_directory_row(directory, *group.ranks.begin());
    }
  }
  std::vector<DirectoryRow> rows;
  for (auto& [key, row] : rows_by_key) rows.push_back(std::move(row));
  return rows;
}

std::string format_directory_row(const DirectoryRow& row) {
  return fmt::format("{:12} {} ({}{}{})", get_enum_name(row.kind), row.path, row.file_system,
                     row.available_bytes ? fmt::format(", {} free", format_size(*row.available_bytes)) : "",
                     row.exists.value_or(true) ? "" : ", not created");
}

}  // namespace gpucheck
