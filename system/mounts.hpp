// The mount table, and the free space of a file system.
#pragma once

#include <vector>

#include "base/files.hpp"
#include "base/json.hpp"

namespace gpucheck {

struct Mount {
  std::string point;
  std::string type;    // "ext4", "nfs4", "fuse.sshfs"
  std::string source;  // A device, or "server:/export".
  std::string root;    // The directory of the file system that appears at `point`; not "/" for a bind mount.
  bool is_noexec = false;

  /// Returns true for a type that several hosts can mount at the same time.
  [[nodiscard]] bool is_network() const;
};
GPUCHECK_JSON(Mount, point, type, source, root, is_noexec)

/// Reads /proc/self/mountinfo, which does not block on an unresponsive file system.
[[nodiscard]] std::vector<Mount> read_mounts(const fs::path& root);
/// Returns a text that is equal for two processes of one host if they share a mount namespace.
[[nodiscard]] std::string read_mount_namespace(const fs::path& root);
/// Returns the mount that contains `path`, which must be absolute and free of links. It is empty if there is none.
[[nodiscard]] Mount find_mount(const std::vector<Mount>& mounts, const fs::path& path);

/// A number of bytes or inodes.
struct Capacity {
  std::int64_t total = 0;
  std::int64_t available = 0;
  bool is_quota = false;  // The user's quota is lower than the file system's free space.
};
GPUCHECK_JSON(Capacity, total, available, is_quota)

/// A member is empty if the file system does not report it, as with inodes on Btrfs.
struct FileSystemSpace {
  std::optional<Capacity> bytes;
  std::optional<Capacity> inodes;
};
GPUCHECK_JSON(FileSystemSpace, bytes, inodes)

/// Returns what this user can still allocate in `directory`. It blocks while the file system does not respond.
[[nodiscard]] FileSystemSpace read_file_system_space(const fs::path& directory, const Mount& mount);

}  // namespace gpucheck
