#include "checks/storage/directory_inspector.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <random>

#include "base/file_descriptor.hpp"

namespace gpucheck {
namespace {

/// Throws FileError with the current errno unless `has_succeeded`.
void require_file_operation(bool has_succeeded, std::string_view operation, const fs::path& path) {
  if (has_succeeded) return;
  const int number = errno;
  throw FileError{number, fmt::format("{} {}", operation, path.native())};
}

std::string format_test_file_name(const TestFileId& id) {
  return fmt::format(".gpucheck-{:016x}-{}-{}", id.run_id, id.rank, id.index);
}

/// The content is incompressible, and too large to be stored in an inode, so that it needs free blocks.
std::string generate_test_content(const TestFileId& id) {
  std::mt19937_64 random{id.run_id + id.rank};
  std::vector<std::uint64_t> values(16 * KiB / sizeof(std::uint64_t));
  std::ranges::generate(values, std::ref(random));
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(std::uint64_t)};
}

/// Opening a directory makes an NFS client revalidate it and discard its cached failed lookups. It also triggers an
/// automount.
void revalidate_directory(const fs::path& directory) {
  const FileDescriptor descriptor{::open(directory.c_str(), O_RDONLY | O_DIRECTORY)};
}

/// Returns at most `max_count` names, without hidden ones, so that a directory with millions of entries is not read.
std::vector<std::string> list_first_entries(const fs::path& directory, std::size_t max_count) {
  const std::unique_ptr<DIR, int (*)(DIR*)> stream{::opendir(directory.c_str()), ::closedir};
  require_file_operation(stream != nullptr, "opening", directory);
  std::vector<std::string> names;
  while (names.size() < max_count) {
    errno = 0;
    const dirent* const entry = ::readdir(stream.get());
    require_file_operation(entry != nullptr || errno == 0, "listing", directory);
    if (entry == nullptr) break;
    const std::string_view name = entry->d_name;
    if (!name.starts_with('.') && name != "lost+found") names.emplace_back(name);
  }
  return names;
}

}  // namespace

DirectoryInspector::DirectoryInspector(fs::path path, DirectoryAccess access, TestFileId file_id,
                                       const std::vector<Mount>& mounts, StateListener on_change)
    : path_{std::move(path)}, access_{access}, file_id_{file_id}, mounts_{mounts}, on_change_{std::move(on_change)} {}

void DirectoryInspector::complete_phase(InspectionPhase phase) {
  state_.phase = phase;
  on_change_(state_);
}

void DirectoryInspector::select_mount(const fs::path& path) {
  Mount mount = find_mount(mounts_, path);
  if (mount.point == state_.mount.point) return;
  state_.mount = std::move(mount);
  on_change_(state_);
}

// Resolves one name at a time, so that a timeout or an error can be attributed to a mount.
void DirectoryInspector::resolve_path() {
  if (path_.empty()) throw FileError{ENOENT, "using an empty path"};
  fs::path resolved;
  for (const fs::path& name : path_) {
    if (state_.missing_level_count > 0) {
      ++state_.missing_level_count;
      continue;
    }
    fs::path next = name == ".." ? resolved.parent_path() : resolved / name;
    select_mount(next);
    struct stat status {};
    int result = ::lstat(next.c_str(), &status);
    if (result != 0 && errno == ENOENT) {
      revalidate_directory(resolved);
      result = ::lstat(next.c_str(), &status);
    }
    if (result != 0 && errno == ENOENT) {
      state_.missing_level_count = 1;
      continue;
    }
    require_file_operation(result == 0, "accessing", next);
    if (S_ISLNK(status.st_mode)) {
      std::error_code error;
      const fs::path target = (resolved / fs::read_symlink(next, error)).lexically_normal();
      select_mount(target);
      const std::string operation = fmt::format("following the link {} to {}", next.native(), target.native());
      next = fs::canonical(next, error);
      if (error) throw FileError{error.value(), operation};
    }
    resolved = std::move(next);
  }
  state_.resolved_path = resolved;
  select_mount(resolved);
  if (state_.mount.type != "autofs") return;
  revalidate_directory(resolved);
  state_.mount = find_mount(read_mounts("/"), resolved);
}

void DirectoryInspector::test_write() {
  const fs::path directory = state_.resolved_path;
  const fs::path file = directory / format_test_file_name(file_id_);
  const std::string content = generate_test_content(file_id_);
  FileDescriptor descriptor{::open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0644)};
  require_file_operation(static_cast<bool>(descriptor), "creating a file in", directory);
  state_.test_file = file;
  on_change_(state_);
  require_file_operation(write_all_bytes(descriptor.get(), content), "writing a file in", directory);
  // A cache gets no fsync, which waits for other processes' writes. NFS reports a full disk or quota from close.
  if (access_ == DirectoryAccess::write_durably) {
    require_file_operation(::fsync(descriptor.get()) == 0 || errno == EINVAL, "syncing a file in", directory);
    ::posix_fadvise(descriptor.get(), 0, 0, POSIX_FADV_DONTNEED);
  }
  require_file_operation(::close(descriptor.release()) == 0, "closing a file in", directory);
  const std::optional<std::string> stored_content = read_file(file);
  require_file_operation(stored_content.has_value(), "reading back a file in", directory);
  state_.has_wrong_data = *stored_content != content;
  // A file system that allocates inodes on demand can report 0 free ones, although it has just created a file.
  if (state_.space.inodes && state_.space.inodes->available == 0) state_.space.inodes.reset();
}

void DirectoryInspector::sample_files(const fs::path& directory, int depth) {
  constexpr std::size_t max_entries_per_directory = 8;
  constexpr int max_entry_count = 32;
  constexpr int max_depth = 8;
  constexpr Seconds max_read_time{1};
  const std::vector<std::string> names = list_first_entries(directory, max_entries_per_directory);
  // A tree is empty if it has only directories. An entry that is not sampled can be a file.
  state_.has_entries |= names.size() == max_entries_per_directory;
  for (const std::string& name : names) {
    if (++sampled_entry_count_ > max_entry_count) {
      state_.has_entries = true;
      return;
    }
    const fs::path path = directory / name;
    try {
      struct stat status {};
      require_file_operation(::stat(path.c_str(), &status) == 0, "accessing", path);
      if (S_ISDIR(status.st_mode) && depth < max_depth) {
        sample_files(path, depth + 1);
        continue;
      }
      state_.has_entries = true;
      if (!S_ISREG(status.st_mode)) continue;
      const auto start = Clock::now();
      const FileDescriptor file{::open(path.c_str(), O_RDONLY)};
      std::array<char, 4 * KiB> block;
      require_file_operation(file && ::read(file.get(), block.data(), block.size()) >= 0, "reading", path);
      ++state_.readable_file_count;
      // Tiered storage fetches a whole file for its first read. Several such reads would add up to the timeout.
      if (get_elapsed_time(start) > max_read_time) sampled_entry_count_ = max_entry_count;
    } catch (const FileError& error) {
      state_.has_entries = true;
      // A forbidden file or a dangling link must not hide an I/O error.
      if (!state_.error || (error.number != EACCES && error.number != ENOENT)) state_.error = error;
    }
  }
}

void DirectoryInspector::inspect_directory() {
  try {
    resolve_path();
    const bool exists = state_.missing_level_count == 0;
    if (access_ >= DirectoryAccess::write) {
      state_.space = read_file_system_space(state_.resolved_path, state_.mount);
      test_write();
      if (exists && state_.mount.is_network() && ::access(state_.resolved_path.c_str(), R_OK) == 0)
        state_.has_entries = !list_first_entries(state_.resolved_path, 1).empty();
    } else if (exists && access_ == DirectoryAccess::read_files) {
      sample_files(state_.resolved_path, 0);
    } else if (exists) {
      state_.has_entries = !list_first_entries(state_.resolved_path, 1).empty();
    }
  } catch (const FileError& error) {
    state_.error = error;
  }
  complete_phase(InspectionPhase::inspected);
}

// No host has looked up these random names before, so none has a cached failed lookup. The retries are for file systems
// that answer from a cached listing, such as those on object stores.
void DirectoryInspector::find_test_files(const std::set<int>& writer_ranks, Seconds timeout,
                                         const std::shared_future<void>& stop) {
  constexpr std::chrono::milliseconds retry_interval{250};
  const auto start = Clock::now();
  while (!state_.error && !state_.test_file.empty()) {
    for (const int rank : writer_ranks) {
      if (state_.visible_writers.contains(rank)) continue;
      const TestFileId id{file_id_.run_id, rank, file_id_.index};
      if (read_file(fs::path{state_.resolved_path} / format_test_file_name(id)) == generate_test_content(id))
        state_.visible_writers.insert(rank);
    }
    if (state_.visible_writers == writer_ranks || get_elapsed_time(start) + retry_interval > timeout) break;
    if (stop.wait_for(retry_interval) == std::future_status::ready) break;
    revalidate_directory(state_.resolved_path);
  }
  complete_phase(InspectionPhase::compared);
}

void DirectoryInspector::remove_test_file() {
  if (!state_.test_file.empty() && (::unlink(state_.test_file.c_str()) == 0 || errno == ENOENT))
    state_.test_file.clear();
  complete_phase(InspectionPhase::cleaned_up);
}

}  // namespace gpucheck
