#pragma once

#include "tests/linkage/audit_fixture.hpp"

namespace gpucheck {

/// A Python prefix, "env", with a stub interpreter and a stub PyTorch 2.8 for CUDA 12.8. "site" is its site-packages.
class StubEnvironmentFixture : public AuditFixture {
 protected:
  StubEnvironmentFixture() {
    build_program("env/bin/python3.11", "int main() {}");
    write_file("env/lib/python3.11/encodings/__init__.py", "");
    write_file("env/lib/python3.11/site-packages/pip/__init__.py", "");
    run_shell("ln -s python3.11 env/bin/python; ln -s env/lib/python3.11/site-packages site");
    write_file("site/torch/__init__.py", "");
    set_torch_cuda_version("12.8");
    options.variables = {{"HOME", "@/home"}, {"PATH", "@/bin"}};
  }

  void set_torch_cuda_version(const std::string& version) const {
    write_file("site/torch/version.py", "__version__ = '2.8.0'\ncuda = '" + version + "'\n");
  }
  /// `distribution` is "name-version", and `libraries` are relative to site-packages.
  void write_metadata(const std::string& distribution, const std::vector<std::string>& libraries = {},
                      const std::string& fields = "") const {
    const std::size_t dash = distribution.rfind('-');
    write_file(
        "site/" + distribution + ".dist-info/METADATA",
        fmt::format("Name: {}\nVersion: {}\n{}", distribution.substr(0, dash), distribution.substr(dash + 1), fields));
    std::string record;
    for (const std::string& library : libraries) record += fmt::format("{},sha256={},1\n", library, distribution);
    write_file("site/" + distribution + ".dist-info/RECORD", record);
  }
  /// Returns the fix of the only finding that is not a note, with "@/" in place of the temporary directory.
  [[nodiscard]] std::string get_fix(const std::string& target = "@/env") const {
    Findings findings = run_audit(target).findings;
    std::erase_if(findings, [](const Finding& finding) { return finding.severity == Severity::note; });
    if (findings.size() != 1) return "expected one finding: " + format_report(target);
    const std::string directory = expand_paths("@/");
    std::string fix = findings[0].fix;
    for (std::size_t offset = 0; (offset = fix.find(directory, offset)) != std::string::npos;)
      fix.replace(offset, directory.size(), "@/");
    return fix;
  }
};

}  // namespace gpucheck
