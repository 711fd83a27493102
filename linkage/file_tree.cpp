#include "linkage/file_tree.hpp"

#include <dirent.h>
#include <fnmatch.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <memory>

#include "base/files.hpp"
#include "base/text.hpp"
#include "linkage/parallel.hpp"

namespace gpucheck {
namespace {

DirectoryListing read_directory_entries(const std::string& host_path) {
  const std::unique_ptr<DIR, int (*)(DIR*)> stream{::opendir(host_path.c_str()), ::closedir};
  if (!stream) return {.error = errno};
  DirectoryListing listing;
  while (const dirent* entry = ::readdir(stream.get())) {
    const std::string_view name{entry->d_name};
    if (name == "." || name == "..") continue;
    // Some network file systems do not report the entry type.
    struct stat status {};
    const bool has_status = entry->d_type == DT_UNKNOWN && ::lstat(join_path(host_path, name).c_str(), &status) == 0;
    const int type = has_status ? IFTODT(status.st_mode) : entry->d_type;
    listing.entries.push_back({.name = std::string{name}, .is_directory = type == DT_DIR, .is_link = type == DT_LNK});
  }
  std::ranges::sort(listing.entries, {}, &DirectoryEntry::name);
  return listing;
}

}  // namespace

std::string get_parent_directory(std::string_view path) {
  const std::size_t slash = path.rfind('/');
  if (slash == std::string_view::npos) return ".";
  return std::string{path.substr(0, std::max<std::size_t>(slash, 1))};
}

std::string_view get_file_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

std::string join_path(std::string_view directory, std::string_view name) {
  std::string path{directory};
  if (!path.empty() && !path.ends_with('/')) path += '/';
  return path.append(name);
}

bool matches_glob(const std::string& pattern, std::string_view name) {
  return ::fnmatch(pattern.c_str(), std::string{name}.c_str(), 0) == 0;
}

FileTree::FileTree(const std::string& root) : working_directory_{"/"} {
  std::error_code ignored_error;
  if (root.empty()) {
    working_directory_ = fs::current_path(ignored_error);
  } else {
    root_ = fs::canonical(root);
  }
}

std::string FileTree::make_absolute(std::string_view path) const {
  while (path.starts_with("./")) path.remove_prefix(std::min(path.find_first_not_of('/', 1), path.size()));
  return path.starts_with('/') ? std::string{path} : join_path(working_directory_, path);
}

const FileTree::Node& FileTree::get_node(const std::string& resolved_path) {
  const auto [position, is_new] = nodes_.try_emplace(resolved_path);
  Node& node = position->second;
  if (!is_new) return node;
  const std::string host_path = root_ + resolved_path;
  if (::lstat(host_path.c_str(), &node.stat) != 0) {
    node.error = errno;
  } else if (S_ISLNK(node.stat.st_mode)) {
    std::error_code error;
    node.link_target = fs::read_symlink(host_path, error);
    node.error = error.value();
  }
  return node;
}

FileStatus FileTree::resolve_path(const std::string& path) {
  constexpr int max_link_count = 40;  // The kernel's limit.
  if (path.size() >= PATH_MAX) return {.error = ENAMETOOLONG, .path = path};
  std::vector<std::string_view> pending;
  const auto push_components = [&pending](std::string_view text) {
    const std::vector<std::string_view> names = split_text(text, "/");
    pending.insert(pending.end(), names.rbegin(), names.rend());
  };
  const std::string start = make_absolute(path);
  // The parent directory of most paths is already resolved.
  const auto parent = statuses_.find(get_parent_directory(start));
  const bool is_parent_resolved = parent != statuses_.end() && parent->second.is_directory();
  push_components(is_parent_resolved ? get_file_name(start) : start);
  std::string resolved_prefix = is_parent_resolved ? parent->second.path : "/";
  int link_count = is_parent_resolved ? parent->second.link_count : 0;

  while (!pending.empty()) {
    const std::string_view name = pending.back();
    pending.pop_back();
    if (name == "..") resolved_prefix = get_parent_directory(resolved_prefix);
    if (name.empty() || name == "." || name == "..") continue;
    std::string next = join_path(resolved_prefix, name);
    const Node& found = get_node(next);
    if (found.error != 0) return {.error = found.error, .path = found.error == EACCES ? resolved_prefix : next};
    if (S_ISLNK(found.stat.st_mode)) {
      if (++link_count > max_link_count) return {.error = ELOOP, .path = next};
      if (found.link_target.starts_with('/')) resolved_prefix = "/";
      push_components(found.link_target);
    } else if (!pending.empty() && !S_ISDIR(found.stat.st_mode)) {
      return {.error = ENOTDIR, .path = next};
    } else {
      resolved_prefix = std::move(next);
    }
  }
  return {.path = resolved_prefix, .stat = get_node(resolved_prefix).stat, .link_count = link_count};
}

const FileStatus& FileTree::get_status(const std::string& path) {
  const auto [position, is_new] = statuses_.try_emplace(path);
  if (is_new) position->second = resolve_path(path);
  return position->second;
}

const DirectoryListing& FileTree::list_directory(const std::string& directory) {
  const FileStatus& found = get_status(directory);
  const auto [position, is_new] = listings_.try_emplace(found.error == 0 ? found.path : directory);
  DirectoryListing& listing = position->second;
  if (is_new)
    listing = found.error == 0 ? read_directory_entries(get_host_path(found)) : DirectoryListing{.error = found.error};
  return listing;
}

void FileTree::read_directories(std::span<const std::string> directories) {
  std::vector<std::pair<const FileStatus*, DirectoryListing*>> unread_directories;
  for (const std::string& directory : directories) {
    const FileStatus& status = get_status(directory);
    if (status.error != 0) continue;
    const auto [position, is_new] = listings_.try_emplace(status.path);
    if (is_new) unread_directories.emplace_back(&status, &position->second);
  }
  run_in_parallel(unread_directories.size(), [&](std::size_t index) {
    *unread_directories[index].second = read_directory_entries(get_host_path(*unread_directories[index].first));
  });
}

std::vector<std::string> FileTree::expand_glob(std::string_view pattern) {
  std::vector<std::string> paths{"/"};
  for (const std::string_view component : split_text(pattern, "/")) {
    if (component.empty()) continue;
    std::vector<std::string> extended_paths;
    for (const std::string& directory : paths) {
      if (std::string literal = join_path(directory, component); get_status(literal).error == 0) {
        extended_paths.push_back(std::move(literal));
      } else if (component.find_first_of("*?[") != std::string_view::npos) {
        const std::string wildcards{component};
        for (const DirectoryEntry& entry : list_directory(directory).entries) {
          if (matches_glob(wildcards, entry.name)) extended_paths.push_back(join_path(directory, entry.name));
        }
      }
    }
    paths = std::move(extended_paths);
  }
  return paths;
}

bool matches_any_glob(std::string_view name, std::string_view patterns) {
  return std::ranges::any_of(split_text(patterns, " "),
                             [name](std::string_view pattern) { return matches_glob(std::string{pattern}, name); });
}

std::optional<std::string> FileTree::read_text_file(const std::string& path) {
  const FileStatus& found = get_status(path);
  return found.is_file() ? read_file(get_host_path(found)) : std::nullopt;
}

}  // namespace gpucheck
