#include "system/mounts.hpp"

#include <sys/quota.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "system/system_file.hpp"

namespace gpucheck {
namespace {

/// The kernel writes a space, a tab, a newline or a backslash as a backslash and three octal digits.
std::string unescape_mount_field(std::string_view field) {
  std::string text;
  for (std::size_t index = 0; index < field.size(); ++index) {
    unsigned char byte = field[index];
    if (byte == '\\' && index + 3 < field.size()) {
      std::from_chars(field.data() + index + 1, field.data() + index + 4, byte, 8);
      index += 3;
    }
    text += static_cast<char>(byte);
  }
  return text;
}

bool is_within_mount_point(std::string_view path, std::string_view point) {
  return path.starts_with(point) && (point == "/" || path.size() == point.size() || path[point.size()] == '/');
}

/// Object stores report sizes near 2^64, so the product saturates.
std::int64_t multiply_units(std::uint64_t unit_count, std::uint64_t unit_size) {
  constexpr std::uint64_t max_value = std::uint64_t{1} << 62;
  return static_cast<std::int64_t>(unit_size != 0 && unit_count > max_value / unit_size ? max_value
                                                                                        : unit_count * unit_size);
}

/// A `limit` of 0 means that there is no quota.
void apply_user_quota(std::optional<Capacity>& capacity, std::int64_t limit, std::int64_t used) {
  const std::int64_t available = std::max<std::int64_t>(0, limit - used);
  if (limit != 0 && (!capacity || available < capacity->available)) capacity = Capacity{limit, available, true};
}

}  // namespace

bool Mount::is_network() const {
  // 9p and virtiofs are absent, because sandboxes use them for a root file system that is private to the host.
  constexpr auto network_types = std::to_array<std::string_view>(
      {"nfs",        "nfs4",           "cifs",           "smb3",         "afs",          "lustre",   "gpfs",
       "beegfs",     "ceph",           "wekafs",         "panfs",        "pvfs2",        "gfs2",     "ocfs2",
       "fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.juicefs", "fuse.gcsfuse", "fuse.s3fs"});
  return std::ranges::count(network_types, type) != 0;
}

// A line is "36 35 98:0 /root /point rw,noexec master:1 - ext4 /dev/sda1 rw", with any number of fields before "-".
std::vector<Mount> read_mounts(const fs::path& root) {
  constexpr std::size_t fixed_field_count = 6;
  const std::string content = read_system_file(root / "proc/self/mountinfo");
  std::vector<Mount> mounts;
  for (const std::string_view line : split_text(content, "\n")) {
    const auto fields = split_text(line, " ");
    if (fields.size() < fixed_field_count) continue;
    const auto separator = std::find(fields.begin() + fixed_field_count, fields.end(), "-");
    if (fields.end() - separator < 3) continue;
    mounts.push_back({.point = unescape_mount_field(fields[4]),
                      .type = unescape_mount_field(separator[1]),
                      .source = unescape_mount_field(separator[2]),
                      .root = unescape_mount_field(fields[3]),
                      .is_noexec = contains(fields[5], "noexec")});
  }
  return mounts;
}

std::string read_mount_namespace(const fs::path& root) {
  std::error_code error;
  return fs::read_symlink(root / "proc/self/ns/mnt", error);
}

Mount find_mount(const std::vector<Mount>& mounts, const fs::path& path) {
  // A later mount hides the earlier ones at or below its mount point. After pivot_root, "/" can be listed at any index.
  const Mount* found = nullptr;
  for (const Mount& mount : mounts) {
    const bool is_late_root = mount.point == "/" && found != nullptr && found->point != "/";
    if (!is_late_root && is_within_mount_point(path.native(), mount.point)) found = &mount;
  }
  return found != nullptr ? *found : Mount{};
}

FileSystemSpace read_file_system_space(const fs::path& directory, const Mount& mount) {
  FileSystemSpace space;
  if (struct statvfs status{}; ::statvfs(directory.c_str(), &status) == 0) {
    if (status.f_blocks != 0) {
      space.bytes =
          Capacity{multiply_units(status.f_blocks, status.f_frsize), multiply_units(status.f_bavail, status.f_frsize)};
    }
    if (status.f_files != 0)
      space.inodes = Capacity{multiply_units(status.f_files, 1), multiply_units(status.f_favail, 1)};
  }
  // statvfs reflects a project quota but not a user's. Root is exempt, and quotactl requires a block device.
  if (::geteuid() == 0 || !mount.source.starts_with("/dev/")) return space;
  constexpr std::uint64_t quota_block_bytes = 1024;  // QIF_DQBLKSIZE
  const auto command = static_cast<int>(QCMD(static_cast<unsigned>(Q_GETQUOTA), USRQUOTA));
  dqblk quota{};
  if (::quotactl(command, mount.source.c_str(), static_cast<int>(::geteuid()), reinterpret_cast<char*>(&quota)) == 0) {
    apply_user_quota(space.bytes, multiply_units(quota.dqb_bhardlimit, quota_block_bytes), quota.dqb_curspace);
    apply_user_quota(space.inodes, quota.dqb_ihardlimit, quota.dqb_curinodes);
  }
  return space;
}

}  // namespace gpucheck
