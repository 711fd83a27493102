#include "cli/commands/storage_options.hpp"

#include "base/regex.hpp"
#include "base/text.hpp"

namespace gpucheck {
namespace {

// Each directory is tested on its own thread.
constexpr std::size_t max_directory_count = 64;

/// Splits `list` at each "," or ":" that an absolute path follows, so that a variable can name several directories.
/// Any other is a part of a name, as in "runs/12:30".
std::vector<std::string> split_directory_list(std::string_view list) {
  if (Regex{R"(^\w\w+://)"}.has_match(list))
    throw UsageError{fmt::format("'{}' is a URL; only a mounted directory can be tested", list)};
  const Regex separator{R"((?<=\S)\s*[,:]\s*(?=~?/))"};
  std::vector<std::string> paths;
  while (const auto match = separator.find_first_match(list)) {
    paths.emplace_back(list.substr(0, match->begin));
    list.remove_prefix(match->end);
  }
  paths.emplace_back(list);
  return paths;
}

void require_directory_count(std::size_t count) {
  if (count > max_directory_count) throw UsageError{fmt::format("takes at most {} directories", max_directory_count)};
}

OutputDirectory parse_output_directory(const std::string& text) {
  const std::size_t separator = text.find_last_of("=/");
  if (separator == std::string::npos || text[separator] == '/') return {text};
  if (separator == 0) throw UsageError{fmt::format("'{}' has no directory before the size", text)};
  const std::string size{trim_whitespace(std::string_view{text}.substr(separator + 1))};
  try {
    const std::int64_t bytes = parse_size(size);
    // A name such as "lr=0.1", "seed=42" or "model=7B" must not become another directory with a size.
    if (bytes < MiB && !std::isalpha(static_cast<unsigned char>(size.back())))
      throw UsageError{fmt::format("the size '{}' needs a unit, as in 200GiB", size)};
    if (bytes < KiB) throw UsageError{fmt::format("the size '{}' is less than 1KiB", size)};
    return {std::string{trim_whitespace(std::string_view{text}.substr(0, separator))}, bytes};
  } catch (const UsageError& error) {
    throw UsageError{fmt::format("{}; if '=' is a part of the directory's name, end the name with /", error.what())};
  }
}

void add_output_directories(CommandLine& line, OptionValue list) {
  std::vector<OutputDirectory>& directories = line.get_settings().storage.output_directories;
  for (const std::string& text : split_directory_list(list)) {
    OutputDirectory directory = parse_output_directory(text);
    // The last size takes precedence, as the last value of any other option does.
    std::erase_if(directories, [&](const OutputDirectory& earlier) { return earlier.path == directory.path; });
    directories.push_back(std::move(directory));
  }
  require_directory_count(directories.size());
}

void add_data_directories(CommandLine& line, OptionValue list) {
  std::vector<std::string>& directories = line.get_settings().storage.data_directories;
  std::ranges::move(split_directory_list(list), std::back_inserter(directories));
  require_directory_count(directories.size());
}

}  // namespace

OptionList get_storage_options() {
  return {
      {"output-dir", "DIR[=SIZE]",
       "a directory that the job writes, which all hosts must share, and the space it needs", add_output_directories,
       true},
      {"data-dir", "DIR", "a directory that the job reads on every host", add_data_directories, true},
  };
}

}  // namespace gpucheck
