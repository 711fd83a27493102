#include "linkage/python/job_source.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "linkage/python/python_source.hpp"

namespace gpucheck {
namespace {

bool is_conditional_block(std::string_view statement, bool is_script) {
  const std::string_view keyword = statement.substr(0, statement.find_first_of(" :"));
  if (keyword == "if" && contains_identifier(statement, "__name__")) return !is_script;
  if (keyword == "def" || keyword == "async") return !is_script;
  return matches_any_glob(keyword, "if elif else try except case");
}

/// Returns whether `statement` imports only settings, such as CUDA_HOME, from a PyTorch `module` that compiles code.
bool is_compiler_settings_import(std::string_view statement, std::string_view module) {
  if (module.starts_with("torch._inductor")) return contains_identifier(statement, "config");
  return statement.starts_with("from torch.utils.cpp_extension ") && !contains(statement, "load") &&
         !contains(statement, "Extension") && !contains(statement, "*");
}

/// Returns the modules that one file imports or calls, with "torch.compile" for each way to enable it.
JobSource parse_module_uses(std::string_view text, std::string_view package, bool is_script) {
  JobSource source;
  std::size_t conditional_indent = std::string::npos;  // Of the outermost enclosing conditional block.
  for (const std::string& line : split_logical_lines(text)) {
    const std::string_view statement = trim_whitespace(line);
    if (const std::size_t indent = line.find_first_not_of(' '); indent <= conditional_indent)
      conditional_indent = is_conditional_block(statement, is_script) ? indent : std::string::npos;
    const ModuleUse use = conditional_indent != std::string::npos || contains_identifier(statement, "if")
                              ? ModuleUse::conditional
                              : ModuleUse::certain;
    for (const ImportStatement& import : parse_imports(statement, package)) {
      if (!is_compiler_settings_import(statement, import.module)) source.add_use(import.module, use);
    }
    // transformers, accelerate and Lightning enable DeepSpeed through an argument or a plugin.
    if (contains(statement, "deepspeed") || contains(statement, "DeepSpeed"))
      source.add_use("deepspeed", ModuleUse::conditional);
    if (contains(statement, "torch.utils.cpp_extension.")) source.add_use("torch.utils.cpp_extension", use);
    // The second is an argument of transformers' TrainingArguments.
    if (contains_identifier(statement, "torch.compile") || contains_identifier(statement, "torch_compile=True")) {
      const bool may_bypass_inductor =
          contains_identifier(statement, "backend") || contains_identifier(statement, "disable");
      source.add_use("torch.compile", may_bypass_inductor ? ModuleUse::conditional : use);
    }
  }
  return source;
}

}  // namespace

ModuleUse JobSource::get_use(std::string_view module) const {
  const auto found = modules.find(module);
  return found == modules.end() ? ModuleUse::none : found->second;
}

void JobSource::add_use(std::string_view module, ModuleUse use) {
  constexpr std::size_t max_name_length = 255;
  for (std::size_t end = 0; end != std::string_view::npos && module.size() <= max_name_length;) {
    end = module.find('.', end + 1);
    ModuleUse& recorded_use = modules[std::string{module.substr(0, end)}];
    recorded_use = std::max(recorded_use, use);
  }
}

JobSource read_job_source(FileTree& files, const std::string& script) {
  struct SourceFile {
    std::string path;
    std::string package;
    ModuleUse use;
  };
  constexpr std::size_t max_file_count = 257;
  const std::string directory = get_parent_directory(files.get_status(script).path);
  JobSource job;
  std::vector<SourceFile> queue{{script, "", ModuleUse::certain}};
  for (std::size_t index = 0; index < std::min(queue.size(), max_file_count); ++index) {
    const SourceFile file = queue[index];
    const std::string text = files.read_text_file(file.path).value_or("");
    for (const char* marker : {".cu\"", ".cu'", "cuda_sources", "CUDAExtension", "with_cuda=True"})
      job.has_cuda_sources |= contains(text, marker);
    for (const auto& [module, use_in_file] : parse_module_uses(text, file.package, index == 0).modules) {
      const ModuleUse use = std::min(use_in_file, file.use);
      if (use <= job.get_use(module)) continue;
      job.add_use(module, use);
      std::string relative_path = module;
      std::ranges::replace(relative_path, '.', '/');
      const std::string stem = join_path(directory, relative_path);
      if (files.get_status(stem + "/__init__.py").is_file()) {
        queue.push_back({stem + "/__init__.py", module, use});
      } else if (files.get_status(stem + ".py").is_file()) {
        queue.push_back({stem + ".py", module.substr(0, module.rfind('.')), use});
      }
    }
  }
  return job;
}

}  // namespace gpucheck
