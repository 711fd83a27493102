#include "linkage/python/package_metadata.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/files.hpp"
#include "base/text.hpp"

namespace gpucheck {
namespace {

std::string read_metadata_file(FileTree& files, const std::string& path) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  std::string text = files.read_text_file(path).value_or("");
  if (text.starts_with(byte_order_mark)) text.erase(0, byte_order_mark.size());
  return text;
}

/// The format is that of email headers: a line that starts with whitespace continues one, and an empty line ends them.
void parse_metadata_headers(std::string_view text, Distribution& package) {
  std::string* value = nullptr;
  while (!text.empty() && !text.starts_with('\n') && !text.starts_with("\r\n")) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (line.starts_with(' ') || line.starts_with('\t')) {
      if (value != nullptr) value->append(" ").append(trim_whitespace(line));
      continue;
    }
    const std::size_t colon = line.find(':');
    const std::string key = colon == std::string_view::npos ? "" : to_lower_case(line.substr(0, colon));
    value = key == "name"            ? &package.name
            : key == "version"       ? &package.version
            : key == "requires-dist" ? &package.requirements.emplace_back()
                                     : nullptr;
    if (value != nullptr) *value = trim_whitespace(line.substr(colon + 1));
  }
}

/// The sections of requires.txt are "[extra]", "[:marker]" and "[extra:marker]".
std::vector<std::string> parse_egg_requirements(std::string_view text) {
  std::vector<std::string> requirements;
  std::string condition;
  for (const std::string& line : split_nonempty_lines(text)) {
    if (!line.starts_with('[')) {
      requirements.push_back(condition.empty() ? line : fmt::format("{} ; {}", line, condition));
      continue;
    }
    const std::string section = line.substr(1, line.size() - 2);
    const std::string extra = section.substr(0, section.find(':'));
    condition = extra.size() < section.size() ? fmt::format("({})", section.substr(extra.size() + 1)) : "";
    if (!extra.empty()) condition += fmt::format("{}extra == '{}'", condition.empty() ? "" : " and ", extra);
  }
  return requirements;
}

/// The rows of RECORD are "path,hash,size".
void parse_record_file(std::string_view record, Distribution& distribution) {
  for (std::size_t found = 0; (found = record.find(".so", found)) != std::string_view::npos;) {
    const std::size_t start = record.rfind('\n', found) + 1;
    found = std::min(record.find('\n', found), record.size());
    const std::string_view row = trim_whitespace(record.substr(start, found - start));
    const std::size_t comma = row.find(',');
    if (comma == std::string_view::npos || !is_library_name(get_file_name(row.substr(0, comma)))) continue;
    distribution.libraries[fs::path{join_path(distribution.site, row.substr(0, comma))}.lexically_normal()] =
        row.substr(comma + 1);
  }
}

}  // namespace

Distribution read_distribution(FileTree& files, const std::string& metadata_path) {
  const std::string stem = fs::path{metadata_path}.stem();
  const FileStatus& status = files.get_status(metadata_path);
  Distribution package{.name = stem.substr(0, stem.rfind('-')),
                       .version = stem.substr(stem.rfind('-') + 1),
                       .site = get_parent_directory(metadata_path),
                       .installed_at = {status.stat.st_mtim.tv_sec, status.stat.st_mtim.tv_nsec},
                       .metadata_path = metadata_path};
  if (metadata_path.ends_with(".dist-info")) {
    parse_metadata_headers(read_metadata_file(files, metadata_path + "/METADATA"), package);
    parse_record_file(read_metadata_file(files, metadata_path + "/RECORD"), package);
  } else {
    parse_metadata_headers(read_metadata_file(files, metadata_path + (status.is_file() ? "" : "/PKG-INFO")), package);
    if (package.requirements.empty())
      package.requirements = parse_egg_requirements(read_metadata_file(files, metadata_path + "/requires.txt"));
  }
  package.name = normalize_distribution_name(package.name);
  return package;
}

std::set<std::string> list_recorded_modules(FileTree& files, const Distribution& package) {
  std::set<std::string> modules;
  for (const std::string& row : split_nonempty_lines(read_metadata_file(files, package.metadata_path + "/RECORD"))) {
    const std::string path = "/" + row.substr(0, row.find(','));
    if (!path.ends_with(".py") && !path.ends_with(".so")) continue;
    std::string module = path.ends_with("/__init__.py") ? get_parent_directory(path) : get_module_stem(path);
    std::ranges::replace(module, '/', '.');
    modules.insert(module.substr(1));
  }
  return modules;
}

bool is_conventional_module(std::string_view module, const std::string& name) {
  constexpr std::pair<std::string_view, std::string_view> irregular_names[]{
      {"PIL", "pillow"},           {"cv2", "opencv-python"},        {"cv2", "opencv-python-headless"},
      {"sklearn", "scikit-learn"}, {"google.protobuf", "protobuf"}, {"grpc", "grpcio"},
      {"attr", "attrs"},           {"pkg_resources", "setuptools"}, {"triton", "pytorch-triton"},
      {"pynvml", "nvidia-ml-py"}};
  const std::string base = normalize_distribution_name(module);
  return name == base || name == "py" + base || name == "py-" + base || name == "python-" + base ||
         name == base + "-py" || std::ranges::count(irregular_names, std::pair{module, std::string_view{name}}) != 0;
}

}  // namespace gpucheck
