// Packages that select a binary at run time, as stubs. scripts/test-toolchains runs the real ones.
#include "tests/linkage/stub_environment.hpp"

namespace gpucheck {
namespace {

using testing::AllOf;
using testing::EndsWith;
using testing::HasSubstr;
using testing::StartsWith;

constexpr const char* missing_backend_failure = "fail library-missing libraries.backend";
constexpr const char* mismatched_backend_failure = "fail library-mismatch libraries.backend";

class BackendTest : public StubEnvironmentFixture {
 protected:
  /// Builds a PyTorch that was compiled with cuDNN 9.8 and NCCL 2.27, and loads cuDNN 9.10 and NCCL 2.27.
  void install_torch_libraries() const {
    install_two_cudnn_versions("site/nvidia/cudnn/lib");
    build_nccl("site/nvidia/nccl/lib", 22703);
    build_library("site/torch/lib/libtorch_cuda.so", "long _ZN5torch4cuda4nccl7versionEv() { return 0x2001b0003; }",
                  "site/nvidia/cudnn/lib/libcudnn.so.9 site/nvidia/nccl/lib/libnccl.so.2 "
                  "-Wl,--enable-new-dtags,-rpath,'$ORIGIN/../../nvidia/cudnn/lib:$ORIGIN/../../nvidia/nccl/lib'");
    build_library("site/torch/_C.so", "", "site/torch/lib/libtorch_cuda.so -Wl,-rpath,'$ORIGIN/lib'");
    write_file("site/torch/include/caffe2/core/macros.h", "  {\"CUDNN_VERSION\", \"9.8.0\"}, \\\n");
    write_metadata("torch-2.8.0", {}, "Requires-Dist: nvidia-cudnn-cu12==9.10.2.21; platform_system == \"Linux\"\n");
    write_metadata("nvidia_cudnn_cu12-9.10.2.21", {"nvidia/cudnn/lib/libcudnn_graph.so.9"});
  }
  void build_nccl(const std::string& directory, int version) const {
    build_library(directory + "/libnccl.so.2",
                  fmt::format("int ncclGetVersion(int* version) {{ *version = {}; return 0; }}", version), "-O1");
  }
};

TEST_F(BackendTest, SelectsBitsandbytesBinaryByTorchCudaVersion) {
  write_file("site/bitsandbytes/__init__.py", "");
  write_file("site/bitsandbytes/cextension.py", "import ctypes\n");
  write_metadata("bitsandbytes-0.45.5");
  build_library("site/bitsandbytes/libbitsandbytes_cuda128.so", "");
  run_shell("cd site/bitsandbytes; cp libbitsandbytes_cuda128.so libbitsandbytes_cuda124.so");
  EXPECT_EQ(format_report("@/env"), "");
  options.variables["BNB_CUDA_VERSION"] = "121";
  EXPECT_EQ(get_fix(), "unset BNB_CUDA_VERSION");
  options.variables.erase("BNB_CUDA_VERSION");

  set_torch_cuda_version("12.6");
  EXPECT_THAT(get_fix(), StartsWith("export BNB_CUDA_VERSION=124 "));
  write_file("site/bitsandbytes/cextension.py", "def _find_cuda_libs(): pass\n");
  EXPECT_EQ(format_report("@/env"), "");

  set_torch_cuda_version("13.0");
  EXPECT_EQ(get_verdicts("@/env"), mismatched_backend_failure);
  EXPECT_THAT(get_fix(), EndsWith("install 'bitsandbytes>0.45.5' torch"));
  options.modules = {"torch"};
  EXPECT_EQ(get_verdicts("@/env"), "warn library-mismatch libraries.backend");
  options.no_gpu_severity = Severity::note;
  EXPECT_EQ(get_verdicts("@/env"), "");
}

TEST_F(BackendTest, LoadsSelectedBitsandbytesBinary) {
  write_file("site/bitsandbytes/__init__.py", "");
  write_file("site/bitsandbytes/cextension.py", "import ctypes\n");
  build_library("site/bitsandbytes/libbitsandbytes_cuda118.so", "void run() { undefined_function(); }");
  build_library("site/bitsandbytes/libbitsandbytes_cuda128.so", make_fat_binary_source({"sm_80"}));
  EXPECT_EQ(format_report("@/env"), "");
  options.variables["BNB_CUDA_VERSION"] = "118";
  EXPECT_EQ(get_verdicts("@/env"), mismatched_backend_failure);
  EXPECT_EQ(get_fix(), "unset BNB_CUDA_VERSION");
  options.variables.erase("BNB_CUDA_VERSION");
  options.target.gpus = {{"B200", 100}};
  options.modules = {"bitsandbytes"};
  EXPECT_EQ(get_verdicts("@/env"), "fail gpu-architecture libraries.gpu-code");
}

TEST_F(BackendTest, RequiresOneTorchcodecVariant) {
  write_file("site/torchcodec/__init__.py", "");
  for (const int version : {4, 7}) {
    build_library(fmt::format("opt/a/b/ffmpeg{0}/libavutil.so.10{0}", version), "");
    build_library(fmt::format("site/torchcodec/libtorchcodec_core{}.so", version), "",
                  fmt::format("opt/a/b/ffmpeg{}/*", version));
  }
  EXPECT_EQ(get_verdicts("@/env"), missing_backend_failure);
  EXPECT_THAT(get_fix(), HasSubstr("ffmpeg"));
  write_file("env/conda-meta/history", "# cmd: micromamba create\n");
  EXPECT_THAT(get_fix(), StartsWith("micromamba install -y -p @/env -c conda-forge 'ffmpeg>=4,<8'"));
  write_file("site/torchcodec/_core/ops.py", "_FFMPEG_AVAILABLE = False\n");
  EXPECT_EQ(get_verdicts("@/env"), "note library-missing libraries.optional");
  options.variables["LD_LIBRARY_PATH"] = "@/opt/a/b/ffmpeg4";
  EXPECT_EQ(format_report("@/env"), "");
  build_library("site/torchcodec/libtorchcodec_custom_ops4.so", "void run() { _ZN3c107removedEv(); }");
  EXPECT_EQ(get_verdicts("@/env"), mismatched_backend_failure);
}

TEST_F(BackendTest, ChecksTransformerEnginePackages) {
  write_file("site/transformer_engine/__init__.py", "");
  write_file("site/transformer_engine/common/__init__.py", "import ctypes\n");
  write_metadata("transformer_engine-2.8.0");
  EXPECT_EQ(get_verdicts("@/env"), missing_backend_failure);
  EXPECT_THAT(get_fix(), EndsWith(" transformer-engine-cu12==2.8.0"));

  build_library("site/nvidia/curand/lib/libnvrtc.so.12", "");
  build_library("site/transformer_engine/wheel_lib/libtransformer_engine.so", "void nvte_gemm() {}",
                "site/nvidia/curand/lib/libnvrtc.so.12");
  write_metadata("transformer_engine_cu13-2.8.0");
  EXPECT_THAT(get_fix(), AllOf(HasSubstr("uninstall -y transformer-engine-cu13"), EndsWith("-cu12==2.8.0")));
  run_shell("rm -r site/transformer_engine_cu13-*");
  write_metadata("transformer_engine_cu12-2.8.0");
  EXPECT_THAT(format_report("@/env"), HasSubstr("has no extension for PyTorch"));

  build_library("site/transformer_engine/wheel_lib/transformer_engine_torch.so", "void run() { nvte_gemm(); }");
  EXPECT_EQ(format_report("@/env"), "");
  write_metadata("transformer_engine_torch-2.7.0");
  EXPECT_EQ(get_verdicts("@/env"), mismatched_backend_failure);
  EXPECT_THAT(get_fix(), HasSubstr(" transformer-engine-torch==2.8.0"));
}

TEST_F(BackendTest, RequiresFlashAttentionKernelsForThisPython) {
  write_file("site/flash_attn/__init__.py", "");
  write_file("site/flash_attn/flash_attn_interface.py", "if x:\n  pass\nelse:\n  import flash_attn_2_cuda as gpu\n");
  EXPECT_EQ(get_verdicts("@/env"), missing_backend_failure);
  build_library("site/flash_attn_2_cuda.cpython-310-x86_64-linux-gnu.so",
                make_fat_binary_source({"sm_80"}) + "void PyInit_flash_attn_2_cuda() {}");
  EXPECT_EQ(get_verdicts("@/env"), mismatched_backend_failure);
  run_shell("mv site/flash_attn_2_cuda.* site/flash_attn_2_cuda.so");
  EXPECT_EQ(format_report("@/env"), "");
  options.target.gpus = {{"T4", 75}};
  options.modules = {"flash_attn"};
  EXPECT_EQ(get_verdicts("@/env"), "fail gpu-architecture libraries.gpu-code");
}

TEST_F(BackendTest, ChecksXformersBuildAndFlashAttentionVersion) {
  write_file("site/xformers/__init__.py", "");
  EXPECT_EQ(format_report("@/env"), "") << "later releases have no extension";
  write_file("site/xformers/cpp_lib.json", R"({"version": {"cuda": 1208, "hip": null}})");
  EXPECT_EQ(get_verdicts("@/env"), missing_backend_failure);
  build_library("site/xformers/_C.so", "");
  for (const char* source : {"FLASH_VER_MIN = (2, 7, 1)\nFLASH_VER_LAST = (2, 8, 2)  # 1\n",
                             "FLASH_VER_MIN = parse_version(\"2.7.1\")\nFLASH_VER_LAST = parse_version(\"2.8.2\")\n"}) {
    write_file("site/xformers/ops/fmha/flash.py", source);
    write_file("site/flash_attn/__init__.py", "__version__ = \"2.7.4.post1\"\n");
    EXPECT_EQ(format_report("@/env"), "");
    write_file("site/flash_attn/__init__.py", "__version__ = \"2.8.3\"\n");
    EXPECT_THAT(get_fix(), HasSubstr(" flash-attn==2.8.2"));
  }
  options.variables["XFORMERS_IGNORE_FLASH_VERSION_CHECK"] = "1";
  EXPECT_EQ(format_report("@/env"), "");
  write_file("site/xformers/cpp_lib.json", R"({"version": {"cuda": null}})");
  EXPECT_EQ(get_verdicts("@/env"), mismatched_backend_failure);
}

TEST_F(BackendTest, FailsCudnnOlderThanPyTorchWasCompiledWith) {
  if (!is_x86_64) GTEST_SKIP() << "versions are read from x86-64 code";
  install_torch_libraries();
  EXPECT_EQ(format_report("@/env"), "");
  options.variables["LD_LIBRARY_PATH"] = "@/old";
  EXPECT_EQ(get_verdicts("@/env"), mismatched_backend_failure);
  EXPECT_EQ(get_fix(), "unset LD_LIBRARY_PATH");
  options.variables.erase("LD_LIBRARY_PATH");

  run_shell("cp old/* site/nvidia/cudnn/lib");
  write_metadata("nvidia_cudnn_cu11-9.1.0", {"nvidia/cudnn/lib/libcudnn_graph.so.9"});
  EXPECT_THAT(format_report("@/env"), HasSubstr("is cuDNN 9.1, older than the 9.8 that PyTorch was built for"));
  EXPECT_THAT(get_fix(), AllOf(HasSubstr("uninstall -y nvidia-cudnn-cu11"), EndsWith(" nvidia-cudnn-cu12==9.10.2.21")));
  run_shell("rm -r site/nvidia_cudnn_cu11-*");
  build_library("site/nvidia/cudnn/lib/libcudnn_graph.so.9", "int cudnnGetVersion() { return 90800; }");
  EXPECT_EQ(format_report("@/env"), "");
}

TEST_F(BackendTest, WarnsOfNcclOlderThanPyTorchWasCompiledWith) {
  if (!is_x86_64) GTEST_SKIP() << "versions are read from x86-64 code";
  install_torch_libraries();
  options.variables["LD_LIBRARY_PATH"] = "@/module";
  for (const int version : {22700, 22800}) {
    build_nccl("module", version);
    EXPECT_EQ(format_report("@/env"), "") << version;
  }
  build_nccl("module", 22602);
  EXPECT_EQ(get_verdicts("@/env"), "warn library-mismatch libraries.backend");
  EXPECT_EQ(get_fix(), "unset LD_LIBRARY_PATH");
}

}  // namespace
}  // namespace gpucheck
