// The compute stage on scripted ranks: the findings for each fault, and both sides of each threshold.
#include "checks/compute/burn_in.hpp"
#include "checks/compute/library_calls.hpp"
#include "checks/compute/peer_copies.hpp"
#include "checks/compute/speeds.hpp"
#include "tests/checks/scripted_job.hpp"

namespace gpucheck {
namespace {

class ComputeJob : public testing::Test, public ScriptedJob {
 protected:
  ComputeJob() : ScriptedJob{1, 3} {
    scripts["compute.memory"] = [this](const ProbeRequest& request) {
      return request.rank == 1 ? rank_1_memory : MemoryTestResult{};
    };
    scripts["compute.speed"] = [this](const ProbeRequest& request) {
      return request.rank == 1 ? rank_1_speeds : healthy_speeds;
    };
  }

  std::string check_with_change(const std::function<void(GpuSpeeds&)>& apply_change) {
    apply_change(rank_1_speeds = healthy_speeds);
    return run_stage(check_compute);
  }

  const GpuSpeeds healthy_speeds{.model = "new",
                                 .memory_bytes = 80 * GiB,
                                 .gemm_tflops = 1000,
                                 .memory_gb_per_s = 1000,
                                 .host_to_device_gb_per_s = 100};
  GpuSpeeds rank_1_speeds = healthy_speeds;  // The result of rank 1.
  MemoryTestResult rank_1_memory;
};

TEST_F(ComputeJob, SlowGpuWarnsAndSeverelySlowGpuFails) {
  const char* const slow = "warn hardware compute.speed 1 confirmed";
  EXPECT_EQ(check_with_change([](GpuSpeeds& gpu) { gpu.gemm_tflops = 901; }), "");
  EXPECT_EQ(check_with_change([](GpuSpeeds& gpu) { gpu.gemm_tflops = 899; }), slow);
  EXPECT_THAT(findings.at(0), HasMessage("the GPU is slower than identical GPUs"));
  EXPECT_EQ(check_with_change([](GpuSpeeds& gpu) { gpu.memory_gb_per_s = 351; }), slow);
  EXPECT_EQ(check_with_change([](GpuSpeeds& gpu) { gpu.memory_gb_per_s = 349; }),
            "fail hardware compute.speed 1 confirmed");
  EXPECT_EQ(check_with_change([](GpuSpeeds& gpu) { gpu.host_to_device_gb_per_s = 71; }), "");
  EXPECT_EQ(check_with_change([](GpuSpeeds& gpu) { gpu.host_to_device_gb_per_s = 69; }), slow);
  EXPECT_THAT(findings.at(0), HasMessage("(H2D/D2H) copies are slower"));
}

TEST_F(ComputeJob, DataMismatchFails) {
  EXPECT_EQ(check_with_change([](GpuSpeeds& gpu) { gpu.mismatched_row_count = 1; }),
            "fail hardware compute.gemm 1 confirmed");
  EXPECT_EQ(check_with_change([](GpuSpeeds& gpu) { gpu.mismatched_word_count = 1; }),
            "fail hardware compute.copy 1 confirmed");
  rank_1_memory.mismatched_word_count = 1;
  EXPECT_EQ(run_stage(check_compute), "fail hardware compute.memory 1 confirmed");
}

TEST_F(ComputeJob, KernelLoadErrorOnlyWarns) {
  rank_1_memory.kernel_load_error = "CUDA_ERROR_NO_BINARY_FOR_GPU (209)";
  EXPECT_EQ(run_stage(check_compute), "warn gpu-architecture compute.kernels 1");
  rank_1_memory.kernel_load_error = "CUDA_ERROR_UNSUPPORTED_PTX_VERSION (222)";
  EXPECT_EQ(run_stage(check_compute), "warn driver compute.kernels 1");
}

TEST_F(ComputeJob, GpuModelMissingFromBaselineProducesNote) {
  settings.baseline = Json::object();
  (*settings.baseline)["compute"]["ranks"].push_back(healthy_speeds);
  EXPECT_EQ(run_stage(check_compute), "");
  EXPECT_EQ(check_with_change([](GpuSpeeds& gpu) { gpu.model = "other"; }), "note unknown compute.baseline 1");
}

TEST_F(ComputeJob, BaselineWithoutSpeedsWarnsOnce) {
  settings.baseline = Json::object();
  EXPECT_EQ(run_stage(check_compute, "compute"), "warn unknown compute.baseline");
  report.findings = findings;
  EXPECT_EQ(run_stage(check_compute), "");
}

TEST_F(ComputeJob, InterruptedStageReportsCompletedTests) {
  scripts["compute.speed"] = [](const ProbeRequest&) -> Json { throw std::runtime_error{"interrupted"}; };
  rank_1_memory = {.tested_bytes = 1, .free_bytes = 2};
  EXPECT_THROW(run_stage(check_compute), std::runtime_error);
  const Json& section = report.sections.at("compute");
  EXPECT_EQ(to_json_text(section.at("ranks").at(1)), R"({"rank":1,"tested_bytes":1,"free_bytes":2})");
  EXPECT_EQ(section.at("libraries").size(), 3U);
  EXPECT_FALSE(section.contains("peer_copies"));
}

TEST_F(ComputeJob, SoakWarnsOfSlowdownUnlessMemoryFails) {
  int period_count = 0;
  int mismatch_period = -1;
  scripts["compute.soak"] = [&](const ProbeRequest& request) {
    period_count += request.rank == 0 ? 1 : 0;
    return BurnInResult{{.gemm_tflops = period_count == 1 ? 1000.0 : 740.0},
                        {.mismatched_word_count = request.rank == 1 && period_count == mismatch_period ? 1 : 0}};
  };
  for (settings.soak_duration = Seconds{0.01}; period_count < 3; *settings.soak_duration *= 2) {
    period_count = 0;
    run_stage(check_compute);
  }
  EXPECT_EQ(format_verdicts(findings), "warn hardware compute.speed 0-2 confirmed");
  period_count = 0;
  mismatch_period = 4;
  settings.soak_duration = Seconds{20};
  EXPECT_EQ(run_stage(check_compute), "fail hardware compute.memory 1 confirmed");
  EXPECT_EQ(format_verdicts(evaluate_slowdown(0, std::array{1000.0, 740.0, 751.0})), "");
}

TEST(PublishedRates, ScaleWithPowerLimitAndRequireFullPcieLink) {
  GpuSpeeds gpu{.identity = {.pci_device = 0x2330, .power_limit_watts = 700, .default_power_limit_watts = 700}};
  const auto find_reference = [&](double memory_gb_per_s) {
    gpu.memory_gb_per_s = memory_gb_per_s;
    const auto slow = find_threshold_violations({{0, gpu}}, {});
    return slow.empty() ? "" : slow.at(0).at(0).reference;
  };
  EXPECT_EQ(find_reference(1910), "");
  EXPECT_EQ(find_reference(1900), "healthy GPUs of its model");
  gpu.identity.power_limit_watts = 350;
  EXPECT_EQ(find_reference(955), "");
  EXPECT_EQ(find_reference(950), "healthy GPUs of its model, scaled to its power limit");
  gpu.load_telemetry = {.pcie_generation = 5, .pcie_lanes = 8};
  gpu.host_to_device_gb_per_s = 20;
  EXPECT_EQ(find_reference(955), "");
}

TEST(PeerRates, UntimedGpusDoNotMaskSlowGpu) {
  ByRank<GpuSpeeds> ranks{{0, {.gemm_tflops = 1000}}, {1, {.gemm_tflops = 500}}};
  for (int rank = 2; rank < 16; ++rank) ranks[rank] = {.skip_reason = "it is shared"};
  EXPECT_THAT(find_threshold_violations(ranks, {}), testing::ElementsAre(testing::Key(1)));
}

TEST(PeerRates, ComparesCompletedCopiesWithIdenticalLinks) {
  const auto evaluate_with_healthy_copies = [](const PeerCopy& copy) {
    return format_verdicts(evaluate_peer_copies(
        std::array{copy, PeerCopy{1, 0, 100, 0, "", "NVSwitch"}, PeerCopy{1, 2, 100, 0, "", "NVSwitch"}}, {}));
  };
  EXPECT_EQ(evaluate_with_healthy_copies({0, 2, 81, 0, "", "NVSwitch"}), "");
  EXPECT_EQ(evaluate_with_healthy_copies({0, 2, 79, 0, "", "NVSwitch"}), "warn hardware compute.peer-speed 0,2");
  EXPECT_EQ(evaluate_with_healthy_copies({0, 2, 100, 1, "", "NVSwitch"}), "fail hardware compute.peer-copy 0,2");
  EXPECT_EQ(evaluate_with_healthy_copies({0, 2, 0, 0, "no peer access", "NVSwitch"}), "");
  const std::array corrupt_and_unavailable{PeerCopy{0, 1, 100, 1}, PeerCopy{0, 2, 100, 1},
                                           PeerCopy{0, 3, 0, 0, "no peer access"}};
  EXPECT_EQ(format_verdicts(evaluate_peer_copies(corrupt_and_unavailable, {})),
            "fail hardware compute.peer-copy 0 confirmed");
}

TEST(LibraryCalls, EachCudaVersionSupportsItsArchitectureRange) {
  const auto lacks_gpu_code = [](int cuda_version, int architecture) {
    const std::string detail = "CUBLAS_STATUS_EXECUTION_FAILED (13) while running a GEMM";
    const LibraryTestResult result{.calls = {{"GEMM", "fp32", CallStatus::error, detail}},
                                   .architecture = architecture,
                                   .cuda_version = cuda_version};
    return evaluate_library_calls(0, result).at(0).cause == Cause::gpu_architecture;
  };
  EXPECT_TRUE(lacks_gpu_code(12060, 100));
  EXPECT_FALSE(lacks_gpu_code(12080, 100));
  EXPECT_TRUE(lacks_gpu_code(11070, 90));
  EXPECT_FALSE(lacks_gpu_code(11080, 90));
  EXPECT_FALSE(lacks_gpu_code(11070, 80));
  EXPECT_TRUE(lacks_gpu_code(13000, 70));
  EXPECT_FALSE(lacks_gpu_code(13000, 75));
  EXPECT_FALSE(lacks_gpu_code(12090, 70));
}

TEST(LibraryCalls, MismatchAndUnsupportedFp32Fail) {
  EXPECT_EQ(format_verdicts(evaluate_library_calls(1, {.calls = {{"LSTM", "fp32", CallStatus::mismatch}}})),
            "fail hardware compute.lstm 1 confirmed");
  EXPECT_EQ(format_verdicts(
                evaluate_library_calls(1, {.calls = {{"GEMM", "fp32", CallStatus::unsupported}}, .architecture = 70})),
            "fail gpu-architecture compute.gemm 1 confirmed");
}

}  // namespace
}  // namespace gpucheck
