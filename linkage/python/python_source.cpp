#include "linkage/python/python_source.hpp"

#include <algorithm>
#include <cctype>

#include "base/text.hpp"

namespace gpucheck {
namespace {

std::string_view get_first_token(std::string_view text) {
  return trim_whitespace(text).substr(0, trim_whitespace(text).find_first_of(" \t:"));
}

std::vector<std::string> parse_imported_modules(std::string_view statement, std::string_view package) {
  std::vector<std::string> modules;
  std::string parent;
  if (statement.starts_with("from ")) {
    std::string_view name = get_first_token(statement.substr(5));
    if (name.ends_with(".import")) name.remove_suffix(6);  // As in "from .import name".
    statement = trim_whitespace(trim_whitespace(statement.substr(5)).substr(name.size()));
    if (name.starts_with('.')) {
      for (name.remove_prefix(1); name.starts_with('.'); name.remove_prefix(1))
        package = package.substr(0, package.rfind('.'));
      parent = std::string{package} + (name.empty() ? "" : ".");
    }
    modules.push_back(parent.append(name));
    parent += '.';
  }
  if (!statement.starts_with("import ")) return {};
  for (const std::string_view item : split_text(statement.substr(7), ",")) {
    if (const std::string_view name = get_first_token(item); !name.empty() && name != "*")
      modules.push_back(parent + std::string{name});
  }
  return modules;
}

}  // namespace

std::vector<std::string> split_logical_lines(std::string_view source) {
  if (source.starts_with("\xef\xbb\xbf")) source.remove_prefix(3);
  std::vector<std::string> lines(1);
  int depth = 0;
  for (std::size_t offset = 0; offset < source.size(); ++offset) {
    const char character = source[offset];
    if (character == '#') {
      offset = std::min(source.find('\n', offset), source.size()) - 1;
    } else if (character == '"' || character == '\'') {
      const std::string quote(source.substr(offset, 3) == std::string(3, character) ? 3 : 1, character);
      for (offset += quote.size();
           offset < source.size() && (source[offset] != character || source.substr(offset, quote.size()) != quote);
           ++offset) {
        if (source[offset] == '\\') ++offset;
      }
      offset += quote.size() - 1;
    } else if (character == '\\') {
      offset = std::min(source.find('\n', offset), source.size());
    } else if (character == '\n' && depth <= 0) {
      if (!trim_whitespace(lines.back()).empty()) lines.emplace_back();
      lines.back().clear();
    } else {
      const int depth_change = character == '(' || character == '[' || character == '{'   ? 1
                               : character == ')' || character == ']' || character == '}' ? -1
                                                                                          : 0;
      depth += depth_change;
      if (character == '*') lines.back() += ' ';  // As in "import*".
      lines.back() +=
          depth_change != 0 || character == '\n' || character == '\r' || character == '\t' ? ' ' : character;
    }
  }
  return lines;
}

std::vector<ImportStatement> parse_imports(std::string_view source, std::string_view package) {
  std::vector<ImportStatement> imports;
  std::vector<std::size_t> try_block_imports;  // These become unconditional if the exception handler raises.
  std::string block_keyword;                   // The first token of the current top-level statement.
  std::size_t block_indent = 0;
  for (const std::string& line : split_logical_lines(source)) {
    const std::size_t indent = line.find_first_not_of(" \t");
    if (indent == 0) {
      block_keyword = get_first_token(line);
      block_indent = 0;
      if (block_keyword != "except") try_block_imports.clear();
    } else if (block_indent == 0) {
      block_indent = indent;
    }
    if (block_keyword == "except" && indent == block_indent && get_first_token(line) == "raise") {
      for (const std::size_t index : std::exchange(try_block_imports, {})) imports[index].is_unconditional = true;
    }
    if (!contains(line, "import")) continue;
    for (const std::string_view statement : split_text(line, ";")) {
      for (std::string& module : parse_imported_modules(trim_whitespace(statement), package)) {
        if (block_keyword == "try" && indent == block_indent) try_block_imports.push_back(imports.size());
        imports.push_back({std::move(module), indent == 0});
      }
    }
  }
  return imports;
}

PackageSource read_package_source(FileTree& files, const PythonPackage& package) {
  std::vector<std::string> pending{package.name};
  // Each package within a namespace package is imported by its own name. Some of NVIDIA's wheels add an empty
  // __init__.py to their namespace.
  const std::string& directory = package.paths.front();
  if (package.name == "nvidia" || !files.get_status(join_path(directory, "__init__.py")).is_file()) {
    for (const DirectoryEntry& entry : files.list_directory(directory).entries) {
      if (entry.is_directory) pending.push_back(package.name + "." + entry.name);
    }
  }
  return read_module_source(files, package, std::move(pending));
}

PackageSource read_module_source(FileTree& files, const PythonPackage& package,
                                 std::vector<std::string> entry_modules) {
  constexpr std::size_t max_module_name_length = 255;
  PackageSource found{.required_modules = {package.name}, .referenced_modules = {package.name}};
  const std::string site = get_parent_directory(package.paths.front());
  std::set<std::string> visited;
  std::vector<std::string> pending = std::move(entry_modules);
  while (!pending.empty()) {
    const std::string module = std::move(pending.back());
    pending.pop_back();
    std::string relative = module;
    std::ranges::replace(relative, '.', '/');
    const bool is_package = files.get_status(join_path(site, relative + "/__init__.py")).is_file();
    const std::string parent = is_package ? module : module.substr(0, module.rfind('.'));
    const FileStatus& file = files.get_status(join_path(site, relative + (is_package ? "/__init__.py" : ".py")));
    // Symlink cycles and extra dots can give one file infinitely many module names.
    const std::optional<std::string> text =
        file.is_file() && visited.insert(file.path).second ? files.read_text_file(file.path) : std::nullopt;
    if (!text) continue;

    for (const char* call : {"CDLL", "LoadLibrary", "load_library", "RTLD_GLOBAL", "load_nvidia_dynamic_lib"}) {
      found.opens_libraries |= contains(*text, call);
    }
    if (contains(*text, "load_library")) found.loading_code += *text;
    for (const ImportStatement& statement : parse_imports(*text, parent)) {
      if (statement.module.size() > max_module_name_length) continue;
      // Importing a.b.c runs a and a.b first.
      for (std::size_t end = 0; end != std::string::npos;) {
        end = statement.module.find('.', end + 1);
        const std::string name = statement.module.substr(0, end);
        found.referenced_modules.insert(name);
        if (statement.is_unconditional && found.required_modules.insert(name).second &&
            name.starts_with(package.name + ".")) {
          pending.push_back(name);
        }
      }
    }
  }
  return found;
}

bool contains_identifier(std::string_view source, std::string_view name) {
  const auto is_boundary = [source](std::size_t index) {
    return index >= source.size() ||
           (std::isalnum(static_cast<unsigned char>(source[index])) == 0 && source[index] != '_');
  };
  for (std::size_t offset = 0; (offset = source.find(name, offset)) != std::string_view::npos; ++offset) {
    if (is_boundary(offset - 1) && is_boundary(offset + name.size())) return true;
  }
  return false;
}

}  // namespace gpucheck
