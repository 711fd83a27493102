#include "checks/storage/directory_faults.hpp"

#include <cerrno>

namespace gpucheck {
namespace {

/// A small file system is not a fault, unless it is tiny or mostly used. A large one can be 99% used and still suffice.
bool is_capacity_low(const std::optional<Capacity>& capacity, std::int64_t min_available, std::int64_t ample) {
  constexpr std::int64_t total_per_available = 20;
  return capacity && (capacity->available < min_available ||
                      capacity->available < std::min(ample, capacity->total / total_per_available));
}

DirectoryFault classify_file_error(const DirectoryState& state) {
  using enum DirectoryFault;
  switch (state.error->number) {
    case ESTALE:
    case ENOTCONN:
    case ECONNABORTED:
    case ESHUTDOWN:
    case EHOSTDOWN:
    case ETIMEDOUT:
    case EIO:
    case EUCLEAN:
      return broken_mount;
    case ENOENT:
      return state.readable_file_count > 0 ? unreadable_entry : missing;
    case EACCES:
    case EPERM:
      return state.readable_file_count > 0 ? unreadable_entry : forbidden;
    case ENOTDIR:
      return not_directory;
    case EROFS:
      return read_only;
    case ENOSPC:
      // The test files of other directories can have taken the last inodes.
      return is_capacity_low(state.space.inodes, 16, 0) && !is_capacity_low(state.space.bytes, MiB, 0) ? no_inodes
                                                                                                       : full;
    case EDQUOT:
      return over_quota;
    case EAGAIN:
      return state.resolved_path.empty() ? task_limit : other_error;
    case EFBIG:
      return file_size_limit;
    default:
      return state.readable_file_count > 0 ? unreadable_entry : other_error;
  }
}

}  // namespace

std::vector<const TestedDirectory*> StorageGroup::select_directories(DirectoryKind kind) const {
  std::vector<const TestedDirectory*> selected;
  for (const TestedDirectory& directory : directories) {
    if (directory.kind == kind) selected.push_back(&directory);
  }
  return selected;
}

bool is_mount_fault(DirectoryFault fault) {
  using enum DirectoryFault;
  return fault == unresponsive || fault == broken_mount || fault == wrong_data;
}

std::int64_t sum_required_bytes(const StorageGroup& group, const TestedDirectory& directory) {
  // Directories with different project quotas are on one mount, but report different totals.
  const auto get_key = [](const DirectoryState& state) {
    return std::pair{state.mount.point, state.space.bytes.value_or(Capacity{}).total};
  };
  std::int64_t required_bytes = 0;
  for (const TestedDirectory& other : group.directories) {
    if (other.required_bytes && get_key(other.state) == get_key(directory.state))
      required_bytes += *other.required_bytes;
  }
  return required_bytes;
}

DirectoryFault classify_directory(const StorageGroup& group, const TestedDirectory& directory) {
  using enum DirectoryFault;
  const DirectoryState& state = directory.state;
  const bool exists = state.missing_level_count == 0;
  if (state.has_timed_out) return unresponsive;
  // Nothing creates a missing temporary directory or data directory.
  if (!exists && (directory.kind == DirectoryKind::temporary || directory.kind == DirectoryKind::data)) return missing;
  if (state.error) return classify_file_error(state);
  if (state.has_wrong_data) return wrong_data;
  if (directory.kind == DirectoryKind::data && !state.has_entries) return empty;
  if (get_kind_info(directory.kind).is_compile_cache && state.mount.is_noexec) return noexec;
  if (directory.required_bytes) {
    if (state.space.bytes && state.space.bytes->available < sum_required_bytes(group, directory))
      return insufficient_space;
  } else if (is_capacity_low(state.space.bytes, 8 * MiB, GiB)) {
    return nearly_full;
  }
  if (is_capacity_low(state.space.inodes, 64, 10'000)) return few_inodes;
  if (state.phase == InspectionPhase::cleaned_up && !state.test_file.empty()) return undeletable;
  return !exists && directory.kind == DirectoryKind::output ? not_created : none;
}

Severity get_fault_severity(const TestedDirectory& directory, DirectoryFault fault) {
  const int missing_level_count = directory.state.missing_level_count;
  // Most jobs create their output directory. A missing parent can be a file system that is not mounted.
  if (fault == DirectoryFault::not_created) return missing_level_count == 1 ? Severity::note : Severity::warn;
  if (is_mount_fault(fault)) return directory.use == DirectoryUse::possible ? Severity::warn : Severity::fail;
  // An existing cache shows that this user's jobs use it.
  if (directory.use == DirectoryUse::possible && missing_level_count > 0) return Severity::note;
  return directory.use == DirectoryUse::required && fault < DirectoryFault::nearly_full ? Severity::fail
                                                                                        : Severity::warn;
}

}  // namespace gpucheck
