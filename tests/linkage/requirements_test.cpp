// Requirements of installed packages, and the commands that install them. Real imports verify the severities.
#include "base/text.hpp"
#include "linkage/python/installer.hpp"
#include "linkage/python/matching_release.hpp"
#include "linkage/python/requirement.hpp"
#include "tests/linkage/audit_fixture.hpp"

namespace gpucheck {
namespace {

using testing::AllOf;
using testing::EndsWith;
using testing::HasSubstr;
using testing::StartsWith;

TEST(RequirementSyntax, AgreesWithPackagingLibrary) {
  const ElfFixtureBuilder shell;
  const CommandResult generator = shell.try_run_shell(
      GPUCHECK_TEST_PYTORCH " -B " GPUCHECK_SOURCE_DIR "/tests/linkage/generate_requirements.py >cases.json");
  ASSERT_TRUE(generator.status->is_success()) << generator.output;
  const Json cases = Json::parse(read_file(shell.expand_paths("@/cases.json")).value());
  const auto variables = cases["variables"].get<MarkerVariables>();
  std::map<std::string, int> count_by_result;
  for (const Json& test_case : cases["specifiers"]) {
    const std::optional<Requirement> requirement = parse_requirement(test_case[0].get<std::string>());
    const Json result = requirement ? Json(requirement->accepts(test_case[1].get<std::string>())) : Json{};
    ASSERT_EQ(result, test_case[2]) << test_case;
    ++count_by_result["specifier " + result.dump()];
  }
  for (const Json& test_case : cases["markers"]) {
    const std::optional<bool> value = evaluate_marker(test_case[0].get<std::string>(), variables);
    const Json result = value ? Json(*value) : Json{};
    ASSERT_EQ(result, test_case[1]) << test_case;
    ++count_by_result["marker " + result.dump()];
  }
  EXPECT_THAT(count_by_result, AllOf(testing::SizeIs(6), testing::Each(testing::Pair(testing::_, testing::Gt(200)))));
}

TEST(RequirementSyntax, LimitsMarkerNesting) {
  const auto nest_marker = [](std::size_t depth) {
    return std::string(depth, '(') + "extra == 'a'" + std::string(depth, ')');
  };
  EXPECT_EQ(evaluate_marker(nest_marker(100), {{"extra", "a"}}), true);
  EXPECT_EQ(evaluate_marker(nest_marker(1'000'000), {{"extra", "a"}}), std::nullopt);
}

TEST(MatchingRelease, FollowsPublishedMetadata) {
  const std::vector<std::array<std::string, 3>> cases{
      {"torchvision", "2.8.0+cu128", "==0.23.0"}, {"torchvision", "2.12.1", "==0.27.1"},
      {"torchvision", "2.0.1", "==0.15.2"},       {"torchvision", "1.13.1", "==0.14.*"},
      {"torchvision", "2.16.0", ">=0.29.1"},      {"torchaudio", "2.10.0", "==2.10.0"},
      {"torchaudio", "2.13.0", ">=2.11"},         {"xformers", "2.8.0", "==0.0.32.post2"},
      {"torchcodec", "2.9.1", "==0.9.*"}};
  for (const auto& [name, torch_version, specifier] : cases)
    EXPECT_EQ(find_matching_release(name, torch_version), name + specifier);
  EXPECT_EQ(find_matching_release("torchvision", "2.8.0a0+5228986c39"), std::nullopt);
  EXPECT_EQ(find_matching_release("flash-attn", "2.8.0"), std::nullopt);
}

/// An environment with a copy of the system's interpreter, whose standard library is found by its compile-time prefix.
class RequirementsTest : public AuditFixture {
 protected:
  RequirementsTest() {
    run_shell(
        "mkdir -p env/bin; cp /usr/bin/python3 env/bin; version=$(basename $(realpath /usr/bin/python3))\n"
        "mkdir -p env/lib/$version/site-packages; ln -s env/lib/$version/site-packages site; ln -s env/lib/$version "
        "stdlib");
    write_file("env/pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n");
    install_package("pip", "25.0");
  }

  void install_package(const std::string& name, const std::string& version,
                       const std::vector<std::string>& requirements = {}, const std::string& source = "",
                       const std::string& installer = "pip") const {
    remove_package(name);
    std::string metadata = fmt::format("Metadata-Version: 2.1\nName: {}\nVersion: {}\n", name, version);
    for (const std::string& requirement : requirements) metadata += "Requires-Dist: " + requirement + "\n";
    const std::string directory = fmt::format("site/{}-{}.dist-info/", name, version);
    write_file(directory + "METADATA", metadata + "\nRequires-Dist: only-in-the-description\n");
    write_file(directory + "RECORD", name + "/__init__.py,,\n");
    write_file(directory + "INSTALLER", installer + "\n");
    write_file("site/" + name + "/__init__.py", source);
  }
  void remove_package(const std::string& name) const {
    fs::remove_all(expand_paths("@/site/" + name));
    for (const fs::directory_entry& entry : fs::directory_iterator{expand_paths("@/site")}) {
      if (entry.path().filename().string().starts_with(name + "-")) fs::remove_all(entry);
    }
  }
  void install_torch(const std::vector<std::string>& requirements, const std::string& source = "",
                     const std::string& installer = "pip") const {
    install_package("torch", "2.8.0", requirements, source, installer);
    write_file("site/torch/version.py", "cuda = '12.8'\n");
  }
  void convert_to_conda(const std::string& history) const {
    run_shell("rm env/pyvenv.cfg");
    write_file("env/conda-meta/history", history);
  }
  [[nodiscard]] bool can_import(const std::string& module) const {
    return try_run_shell("env/bin/python3 -B -c 'import " + module + "'").status->is_success();
  }
  [[nodiscard]] std::string audit_environment() const { return format_report("@/env/bin/python3"); }
  /// The result has "@/" in place of the temporary directory.
  [[nodiscard]] std::string format_command(const std::vector<std::string>& requirements,
                                           const InstallOptions& install = {}) const {
    ObjectStore store;
    const PythonEnvironment python{store, expand_paths("@/env/bin/python3"), {{"PATH", expand_paths("@/tools")}}};
    std::string command = format_install_command(python, requirements, install);
    for (std::size_t offset = 0; (offset = command.find(expand_paths("@/"))) != std::string::npos;)
      command.replace(offset, expand_paths("@/").size(), "@/");
    return command;
  }
};

TEST_F(RequirementsTest, FailsMissingRequirementExactlyWhenImportDoes) {
  install_package("middle", "1.0", {"leaf>=2"}, "import leaf\n");
  for (const auto& [source, verdict] : std::vector<std::pair<std::string, std::string>>{
           {"import typing_extensions", "fail library-missing: torch 2.8.0 would fail"},
           {"from middle import *", "fail library-missing: torch 2.8.0 would fail"},
           {"try:\n  import typing_extensions\nexcept ImportError:\n  pass", "warn library-missing"},
           {"def save():\n  import typing_extensions", "warn library-missing"}}) {
    install_torch({"Typing_Extensions (>=4.10)", "middle"}, source);
    EXPECT_THAT(audit_environment(), AllOf(StartsWith(verdict), HasSubstr("'typing-extensions>=4.10'"))) << source;
    EXPECT_EQ(can_import("torch"), verdict.starts_with("warn")) << source;
  }
  write_file("site/torch/_dynamo/__init__.py", "import typing_extensions\n");
  EXPECT_THAT(audit_environment(), AllOf(StartsWith("fail"), HasSubstr("every optimizer")));
  write_file("site/typing_extensions.py", "");
  EXPECT_EQ(get_verdicts("@/env"), "note library-missing libraries.requirements");
}

TEST_F(RequirementsTest, DistinguishesStandardModuleFromItsBackport) {
  install_torch({"importlib-metadata", "dataclasses"}, "import importlib.metadata, dataclasses");
  EXPECT_TRUE(can_import("torch"));
  EXPECT_EQ(get_verdicts("@/env"), "warn library-missing libraries.requirements");
}

TEST_F(RequirementsTest, RatesConflictByItsEffectOnImport) {
  install_torch({"helper>=2,<3"}, "from helper import feature\n");
  install_package("helper", "2.5", {}, "feature = 1");
  EXPECT_EQ(audit_environment(), "");
  install_package("helper", "1.0");
  EXPECT_THAT(audit_environment(),
              AllOf(StartsWith("fail library-mismatch"), EndsWith("-m pip install 'helper>=2,<3'\n")));
  install_package("helper", "3.0");
  EXPECT_FALSE(can_import("torch"));
  EXPECT_THAT(audit_environment(), AllOf(StartsWith("fail"), HasSubstr("it lacks helper.feature")));
  install_package("helper", "3.0", {}, "feature = 1");
  EXPECT_TRUE(can_import("torch"));
  EXPECT_THAT(audit_environment(), StartsWith("warn"));
  install_torch({"helper>=2,<3"});
  EXPECT_THAT(audit_environment(), StartsWith("note"));
}

TEST_F(RequirementsTest, FailsOldVersionExactlyWhenImportDoes) {
  for (const auto& [statement, source, verdict] : std::vector<std::array<std::string, 3>>{
           {"from helper import Self", "Self = 1", "warn"},
           {"from helper import Self", "# Has no Self, nor `from typing import *`.", "fail"},
           {"from helper import Any",
            "BuildTopDescriptorsAndMessages = exec\nBuildTopDescriptorsAndMessages('\\x41ny = 1')", "warn"},
           {"from helper import Self", "_Self = SelfType = 1", "fail"},
           {"from helper.kinds import Kind", "from os import *  # Has no kinds.", "fail"},
           {"from helper.kinds import Kind", "import sys\nsys.modules['helper.kinds'] = type('', (), {'Kind': 1})",
            "warn"}}) {
    install_torch({"helper>=2"}, statement);
    install_package("helper", "1.0", {}, source);
    EXPECT_THAT(audit_environment(), StartsWith(verdict)) << source;
    EXPECT_EQ(can_import("torch"), verdict == "warn") << source;
  }
}

TEST_F(RequirementsTest, OnlyNotesSnapshotOfRequiredReleaseAndLegacyVersion) {
  install_package("torch", "2.6.0a0+df5bbc09d1.nv24.12", {"helper>=1"}, "import helper");
  write_file("site/torch/version.py", "cuda = '12.6'\n");
  install_package("helper", "1.1build1");
  install_package("accelerate", "1.0", {"torch>=2.6.0"}, "import torch");
  EXPECT_EQ(get_verdicts("@/env"), "note library-mismatch libraries.requirements");
  install_package("accelerate", "1.0", {"torch>=2.7.0"}, "import torch");
  EXPECT_THAT(audit_environment(), StartsWith("warn"));
}

TEST_F(RequirementsTest, FailsNewMajorVersionOnlyForImportedCodeThatItRejects) {
  install_package("numpy", "2.2.0");
  install_package("solver", "1.0", {"numpy<2"});
  write_file("site/solver-1.0.dist-info/RECORD", "solver/__init__.py,,\nsolver/kernels.so,,\n");
  build_library("site/solver/kernels.so", "");
  install_torch({"solver"}, "import numpy, solver");
  EXPECT_THAT(audit_environment(), StartsWith("warn"));
  build_library("site/solver/kernels.so", R"(const char* get_capsule_name() { return "_ARRAY_API"; })");
  EXPECT_THAT(audit_environment(), StartsWith("fail"));
  install_torch({"solver"}, "import numpy");
  EXPECT_THAT(audit_environment(), StartsWith("warn"));

  install_package("protobuf", "4.25.0");
  install_torch({"protobuf<3.20"}, "import protobuf");
  EXPECT_THAT(audit_environment(), StartsWith("fail"));
  options.variables["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "python";
  EXPECT_THAT(audit_environment(), StartsWith("warn"));
}

TEST_F(RequirementsTest, FailsRequestedModuleAfterWarningForItsFramework) {
  install_torch({"absent"}, "import absent");
  install_package("tool", "1.0", {"torch"}, "import torch");
  options.modules = {"tool"};
  EXPECT_EQ(get_verdicts("@/env"), "fail library-missing libraries.requirements");
  options.modules.clear();
  install_torch({"absent"});
  install_package("accelerate", "1.0", {"torch"}, "import absent");
  EXPECT_THAT(audit_environment(), HasSubstr("fail library-missing: accelerate 1.0 would fail"));
}

TEST_F(RequirementsTest, FailsMissingDistributionWithIrregularModuleName) {
  for (const auto& [name, module] : {std::pair{"py-cpuinfo", "cpuinfo"}, {"nvidia-ml-py", "pynvml"}}) {
    install_package("deepspeed", "0.16.0", {name}, fmt::format("import {}", module));
    EXPECT_THAT(audit_environment(), StartsWith("fail")) << name;
  }
}

TEST_F(RequirementsTest, IgnoresMetadataDirectoryThatUninstallLeft) {
  install_torch({"helper"}, "import helper");
  write_file("site/helper-1.0.dist-info/REQUESTED", "");
  EXPECT_FALSE(can_import("torch"));
  EXPECT_THAT(audit_environment(), StartsWith("fail library-missing"));
}

TEST_F(RequirementsTest, InstallsDirectReferenceFromItsUrl) {
  install_torch({"helper @ git+https://example.org/helper.git@v1 ; os_name == 'posix'"}, "import helper");
  EXPECT_THAT(audit_environment(), EndsWith("pip install 'helper @ git+https://example.org/helper.git@v1'\n"));
  convert_to_conda("");
  remove_package("pip");
  EXPECT_THAT(audit_environment(), HasSubstr("-m pip install 'helper @"));
}

TEST_F(RequirementsTest, RemovesSearchPathEntryThatShadowsRequiredVersion) {
  install_torch({"helper>=2"}, "from helper import feature");
  install_package("helper", "1.0");
  run_shell("mkdir old; mv site/helper* old");
  options.variables["PYTHONPATH"] = "@/old/";
  EXPECT_THAT(audit_environment(), EndsWith("-m pip install 'helper>=2') && unset PYTHONPATH\n"));
  install_package("helper", "2.0", {}, "feature = 1");
  EXPECT_THAT(audit_environment(), AllOf(StartsWith("fail"), EndsWith("fix: unset PYTHONPATH\n")));

  run_shell("user=user/lib/$(basename $(realpath stdlib)); mkdir -p $user; mv old $user/site-packages");
  convert_to_conda("");
  options.variables = {{"PYTHONUSERBASE", "@/user"}};
  EXPECT_THAT(audit_environment(), EndsWith("fix: export PYTHONNOUSERSITE=1\n"));
  run_shell("cd user/lib/*/site-packages; mkdir tool-1.0.dist-info; touch tool-1.0.dist-info/METADATA");
  EXPECT_THAT(audit_environment(), EndsWith("pip install 'helper>=2'\n")) << "tool is only in the user site directory";
}

TEST_F(RequirementsTest, IgnoresSourceOfDistributionThatCheckoutShadows) {
  install_torch({"helper>=2"}, "from helper import feature");
  install_package("helper", "1.0");
  write_file("checkout/helper/__init__.py", "feature = 1");
  options.variables["PYTHONPATH"] = "@/checkout";
  EXPECT_THAT(audit_environment(), StartsWith("warn"));
}

TEST_F(RequirementsTest, OnlyNotesUnrelatedPackageUnlessItIsRequested) {
  install_package("tool", "1.0", {"absent"}, "import absent\n");
  EXPECT_THAT(audit_environment(),
              AllOf(StartsWith("note"), HasSubstr("tool 1.0 requires absent, which is not installed")));
  options.modules = {"tool"};
  EXPECT_EQ(get_verdicts("@/env"), "fail library-missing libraries.requirements");
}

TEST_F(RequirementsTest, FailsVersionThatDependentEnforces) {
  install_package("transformers", "4.50.0", {"tokenizers>=0.21,<0.22"});
  install_package("tokenizers", "0.22.1");
  install_package("accelerate", "1.0", {"tokenizers!=0.21.2"});
  EXPECT_THAT(audit_environment(), AllOf(StartsWith("fail"), EndsWith("'tokenizers>=0.21,<0.22,!=0.21.2'\n")));
  install_package("transformers", "4.50.0", {"regex"});
  EXPECT_THAT(audit_environment(), AllOf(StartsWith("fail"), HasSubstr("transformers checks this on import")));
  write_file("site/regex.py", "");
  EXPECT_THAT(audit_environment(), StartsWith("fail")) << "transformers reads the metadata";
  remove_package("transformers");

  install_torch({"pydantic"}, "import pydantic");
  install_package("pydantic_core", "2.99");
  for (const auto& [version, verdict] : {std::pair{"2.11.9", "warn"}, {"2.12.0", "fail"}}) {
    install_package("pydantic", version, {"pydantic-core==2.33.2"}, "import pydantic_core");
    EXPECT_THAT(audit_environment(), StartsWith(verdict)) << version;
  }
}

TEST_F(RequirementsTest, AppliesMarkersAndRequestedExtras) {
  install_package("tool", "1.0",
                  {"base[GPU_Support]", "a; python_version < '3'", "b; sys_platform == 'win32'", "not a requirement"});
  install_package("base", "1.0",
                  {"c; extra == 'gpu-support'", "d; extra == 'test'", "e; python_full_version >= '3.0.1'"});
  EXPECT_EQ(run_audit("@/env").findings.at(0).evidence,
            (std::vector<std::string>{"base 1.0 requires e, which is not installed",
                                      "base 1.0 requires c, which is not installed"}));
}

TEST_F(RequirementsTest, ReadsEachMetadataFormat) {
  write_file("site/egg.egg-info/PKG-INFO", "Name: egg\nVersion: 1.0\n");
  write_file("site/egg.egg-info/requires.txt", "old>1\n[test]\na\n[:python_version<'3']\nb\n[:os_name=='posix']\nc\n");
  write_file("site/old-0.9-py3.11.egg-info", "Name: old\nVersion: 0.9\n");
  write_file("site/dos-1.0.dist-info/METADATA",
             "\xef\xbb\xbfName: dos\r\nVersion: 1.0\r\nrequires-dist: d\r\n >=2\r\n\r\nName: x\r\n");
  write_file("site/~ackup-1.0.dist-info/METADATA", "Name: backup\nVersion: 1.0\nRequires-Dist: e\n");
  EXPECT_EQ(run_audit("@/env").findings.at(0).evidence,
            (std::vector<std::string>{"dos 1.0 requires d>=2, which is not installed",
                                      "egg 1.0 requires old>1, but 0.9 is installed",
                                      "egg 1.0 requires c, which is not installed"}));
}

TEST_F(RequirementsTest, TrustsCondaDependenciesOverPythonMetadata) {
  convert_to_conda("# cmd: /absent/micromamba create\n+conda-forge/noarch::sympy-1.14.0-0\n");
  install_torch({"sympy==1.13.1", "nvidia-cudnn-cu12", "ninja"}, "import sympy", "conda");
  install_package("sympy", "1.14.0", {}, "", "conda");
  write_file("env/conda-meta/pytorch-2.8.0-cuda_0.json", R"({"files": [], "depends": ["sympy >=1.13", "ninja"]})");
  write_file("env/conda-meta/ninja-1.13-0.json", R"({"files": ["bin/ninja"]})");
  EXPECT_EQ(audit_environment(), "");
  run_shell("mkdir -p child/bin; ln -s ../../env/bin/python3 child/bin");
  write_file("child/pyvenv.cfg", "home = @/env/bin\ninclude-system-site-packages = true\n");
  EXPECT_EQ(format_report("@/child"), "");
  install_package("sympy", "1.0");
  EXPECT_THAT(audit_environment(), AllOf(StartsWith("warn"), HasSubstr("-m pip install")));
  remove_package("sympy");
  EXPECT_THAT(audit_environment(), EndsWith("fix: micromamba install -y -p @/env -c conda-forge sympy==1.13.1\n"));
  write_file("env/conda-meta/sympy-1.14.0-0.json", R"({"files": ["sympy-1.14.0.dist-info/RECORD"]})");
  EXPECT_THAT(audit_environment(), HasSubstr("fix: micromamba remove -y -p @/env --force sympy && micromamba install"));
  write_file("env/conda-meta/history", "");
  EXPECT_THAT(audit_environment(), EndsWith("fix: conda install -y -p @/env --force-reinstall sympy==1.13.1\n"));
  EXPECT_THAT(format_command({"torch==2.8.0"}, {.conda_build = "*cuda*"}), EndsWith(" 'pytorch==2.8.0[build=*cuda*]'"));
  EXPECT_EQ(format_command({"flash-attn"}), "@/env/bin/python3 -m pip install flash-attn");
}

TEST_F(RequirementsTest, SelectsInstallerThatExists) {
  EXPECT_EQ(format_command({"a>1", "$(b)"}), "@/env/bin/python3 -m pip install 'a>1' '$(b)'");
  install_package("a", "1", {}, "", "uv");
  install_package("b", "1", {}, "", "uv");
  EXPECT_EQ(format_command({"c"}), "@/env/bin/python3 -m pip install c") << "uv is not installed";
  write_file("tools/uv", "");
  EXPECT_EQ(format_command({"c"}), "uv pip install --python @/env/bin/python3 c");
  EXPECT_THAT(format_command({"torch"}, {.torch_backend = "cu126"}), EndsWith("--torch-backend cu126 torch"));
  run_shell("rm -r site/* tools");
  EXPECT_THAT(format_command({"c"}), EndsWith("python3 -m ensurepip && @/env/bin/python3 -m pip install c"));
  write_file("env/pyvenv.cfg", "uv = 0.9.0\n");
  EXPECT_EQ(format_command({"c"}), "uv pip install --python @/env/bin/python3 c");
}

TEST_F(RequirementsTest, OverridesExternalManagementOnlyOutsideVirtualEnvironment) {
  write_file("stdlib/EXTERNALLY-MANAGED", "");
  write_file("env/pyvenv.cfg", "home = @/env/bin\n");
  EXPECT_THAT(format_command({"c"}), EndsWith("install c"));
  run_shell("rm env/pyvenv.cfg");
  EXPECT_THAT(format_command({"c"}), EndsWith("install --break-system-packages c"));
  install_package("pip", "22.3");
  EXPECT_THAT(format_command({"c"}), EndsWith("install c"));
}

TEST_F(RequirementsTest, KeepsCudaVersionOfFramework) {
  install_torch({"nvidia-cudnn-cu12==9.10.2"});
  build_library("site/nvidia/cudnn/lib/libcudnn.so.9", "");
  build_library("site/torch/_C.so", "void PyInit__C() { cudnnNew(); }",
                "site/nvidia/cudnn/lib/libcudnn.so.9 -Wl,-rpath,'$ORIGIN/../nvidia/cudnn/lib'");
  write_file("site/nvidia_cudnn_cu11-8.0.dist-info/RECORD", "nvidia/cudnn/lib/libcudnn.so.9,sha256=a,1\n");
  write_file("site/nvidia_cudnn_cu12-9.1.dist-info/RECORD", "nvidia/cudnn/lib/libcudnn.so.9,sha256=b,1\n");
  for (const std::string overwritten : {"cu11-8.0", "cu12-9.1"}) {
    run_shell("touch site/nvidia_*; touch -d yesterday site/nvidia_cudnn_" + overwritten + ".dist-info");
    EXPECT_THAT(run_audit("@/env").findings.at(0).fix,
                AllOf(HasSubstr("uninstall -y nvidia-cudnn-cu11 &&"), EndsWith("nvidia-cudnn-cu12==9.10.2")));
  }
}

TEST_F(RequirementsTest, ReplacesExtensionForAnotherCudaByMatchingRelease) {
  install_torch({});
  build_library("site/torch/lib/libc10.so", "");
  build_library("absent/deep/libcudart.so.13", "");
  install_package("torchaudio", "2.11.0", {"torch>=2.11"}, "import torch\nfrom . import _C\n");
  build_library("site/torchaudio/_C.so", "void PyInit__C() {}",
                "site/torch/lib/libc10.so absent/deep/libcudart.so.13 -Wl,-rpath,@/site/torch/lib,-z,nodefaultlib");
  write_file("site/torchaudio-2.11.0.dist-info/RECORD", "torchaudio/_C.so,sha256=a,1\n");
  const Findings findings = run_audit("@/env").findings;
  EXPECT_THAT(findings.at(0).fix, EndsWith("install torchaudio==2.8.0 torch==2.8.0")) << audit_environment();
  EXPECT_EQ(std::ranges::count(findings, Severity::note, &Finding::severity), std::ssize(findings) - 1);

  install_package("server", "1.0", {"torch==2.11.0", "torchaudio==2.11.0"});
  write_file("site/server-1.0.dist-info/RECORD", "server/kernels.so,sha256=a,1\n");
  EXPECT_THAT(run_audit("@/env").findings.at(0).fix, EndsWith("install server==1.0 torch==2.11.0"));
}

}  // namespace
}  // namespace gpucheck
