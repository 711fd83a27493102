#include "linkage/python/conda_prefix.hpp"

#include <algorithm>

#include "base/json.hpp"
#include "base/text.hpp"

namespace gpucheck {
namespace {

/// Returns the NAME of "NAME-VERSION-BUILD".
std::string_view get_conda_package_name(std::string_view full_name) {
  full_name = full_name.substr(0, full_name.rfind('-'));
  return full_name.substr(0, full_name.rfind('-'));
}

/// Applies conda's naming conventions. The bare name is last, because it may be the C library that the package wraps.
std::vector<std::string> list_conda_name_candidates(const std::string& name) {
  return {"py" + name, "python-" + name, name + "-python", name + "-base", name};
}

}  // namespace

CondaPrefix::CondaPrefix(FileTree& files, const std::string& prefix)
    : files_{&files},
      directory_{join_path(prefix, "conda-meta")},
      history_{files.read_text_file(directory_ + "/history").value_or("")} {}

std::optional<CondaPrefix> CondaPrefix::open(FileTree& files, const std::string& prefix) {
  if (!files.get_status(join_path(prefix, "conda-meta")).is_directory()) return std::nullopt;
  return CondaPrefix{files, prefix};
}

std::string CondaPrefix::get_executable() const {
  constexpr std::string_view command_prefix = "# cmd: ";
  std::string executable = "conda";
  for (const std::string& line : split_nonempty_lines(history_)) {
    if (!line.starts_with(command_prefix)) continue;
    const std::string program =
        line.substr(command_prefix.size(), line.find(' ', command_prefix.size()) - command_prefix.size());
    if (!matches_any_glob(get_file_name(program), "conda mamba micromamba")) continue;
    executable = program.starts_with('/') && files_->get_status(program).is_file() ? program : get_file_name(program);
  }
  return executable;
}

std::optional<std::string> CondaPrefix::find_package_name(const std::string& name) const {
  if (const std::string record = find_record(name); !record.empty())
    return std::string{get_conda_package_name(get_file_name(record))};
  // A transaction's lines are "+CHANNEL/SUBDIR::NAME-VERSION-BUILD".
  const std::vector<std::string> lines = split_nonempty_lines(history_);
  for (const std::string& candidate : list_conda_name_candidates(name)) {
    for (const std::string_view line : lines) {
      const std::string_view conda_name = get_conda_package_name(line.substr(line.rfind(':') + 1));
      if (line.starts_with('+') && normalize_distribution_name(conda_name) == candidate) return std::string{conda_name};
    }
  }
  return std::nullopt;
}

std::vector<std::string> CondaPrefix::list_channels() const {
  std::vector<std::string> channels;
  for (const std::string channel : {"pytorch", "nvidia", "conda-forge"}) {
    if (contains(history_, "+" + channel + "/") || contains(history_, "/" + channel + "/linux-"))
      channels.push_back(channel);
  }
  return channels;
}

std::string CondaPrefix::find_record(const std::string& name) const {
  const std::vector<DirectoryEntry>& entries = files_->list_directory(directory_).entries;
  for (const std::string& candidate : list_conda_name_candidates(name)) {
    for (const DirectoryEntry& entry : entries) {
      if (entry.name.ends_with(".json") && normalize_distribution_name(get_conda_package_name(entry.name)) == candidate)
        return join_path(directory_, entry.name);
    }
  }
  return {};
}

bool CondaPrefix::is_native_package(const std::string& name) const {
  const std::optional<std::string> record = files_->read_text_file(find_record(name));
  return record && !contains(*record, ".dist-info") && !contains(*record, ".egg-info");
}

bool CondaPrefix::is_owner_of(const Distribution& package) const {
  // Most recipes set INSTALLER to "conda". Others keep the value of the tool that built them, or have no such file.
  const std::string installer = files_->read_text_file(package.metadata_path + "/INSTALLER").value_or("");
  return trim_whitespace(installer) == "conda" ||
         contains(get_file_name(find_record(package.name)), "-" + package.version + "-");
}

bool CondaPrefix::has_dependency(const Distribution& package, const std::string& name) const {
  const auto skip_file_lists = [](int depth, nlohmann::json::parse_event_t event, const nlohmann::json& value) {
    return depth != 1 || event != nlohmann::json::parse_event_t::key || value == "depends";
  };
  const nlohmann::json record =
      nlohmann::json::parse(files_->read_text_file(find_record(package.name)).value_or(""), skip_file_lists, false);
  if (!record.contains("depends")) return false;
  const std::vector<std::string> candidates = list_conda_name_candidates(name);
  return std::ranges::any_of(record["depends"], [&candidates](const nlohmann::json& dependency) {
    const std::string match_spec = dependency.is_string() ? dependency.get<std::string>() : "";
    const std::string conda_name = match_spec.substr(0, match_spec.find_first_of(" <>=!~["));
    return std::ranges::count(candidates, normalize_distribution_name(conda_name)) != 0;
  });
}

}  // namespace gpucheck
