// The evaluation of checksums, and the compute and batch stages' use of it, on scripted ranks.
#include "checks/batch/batch_probes.hpp"
#include "checks/compute/multiprocessors.hpp"
#include "checks/compute/random_gemm.hpp"
#include "tests/checks/scripted_job.hpp"
#include "workload/training/model/model.hpp"

namespace gpucheck {
namespace {

struct VoteCase {
  std::string name;
  std::string checksums;  // One character for each rank. '?' is a rank whose runs differ.
  std::string expected_verdicts;
  RankSet expected_unmatched_ranks;
  std::string configurations = "xxxxxxxx", gpus = "01234567";
};

const std::vector<VoteCase> vote_cases{
    {"AllAgree", "aaa", ""},
    {"OneGpu", "a", "", {0}},
    {"OneNondeterministicGpu", "?", "fail hardware compute.gemm 0 confirmed"},
    {"TwoDisagree", "ab", "fail hardware compute.gemm 0-1"},
    {"OneOfTwoIsNondeterministic", "a?", "fail hardware compute.gemm 1 confirmed", {0}},
    {"OneOfThree", "baa", "fail hardware compute.gemm 0 confirmed"},
    {"TwoIndependentFaults", "abac", "fail hardware compute.gemm 1,3 confirmed"},
    {"AllDiffer", "abc", "fail hardware compute.gemm 0-2"},
    {"ConsistentMinorityIsNotHardwareFault", "aaabb", "warn library-mismatch compute.gemm 3-4"},
    {"OtherConfigurationsAreNotCompared", "aabbc", "", {4}, "xxyyz"},
    {"RanksOnOneGpuAreUnmatched", "aa", "", {0, 1}, "xx", "00"},
    {"RanksOnOneGpuHaveOneVote", "aaab", "fail hardware compute.gemm 0-3", {}, "xxxx", "0001"},
    {"TwoGpusOutvoteManyRanksOnOne", "aaabb", "fail hardware compute.gemm 0-2 confirmed", {}, "xxxxx", "00012"},
};

using ChecksumVotes = testing::TestWithParam<VoteCase>;

TEST_P(ChecksumVotes, ReportsExpectedRanks) {
  const VoteCase& test_case = GetParam();
  ByRank<ChecksumSet> sets;
  std::vector<RankReport> ranks;
  for (int rank = 0; rank < std::ssize(test_case.checksums); ++rank) {
    const std::uint64_t checksum = static_cast<unsigned char>(test_case.checksums[rank]);
    sets[rank] = {
        {test_case.configurations[rank]},
        {summarize_runs("equal", {1, 1}), summarize_runs("varying", {checksum, checksum == '?' ? 0 : checksum})}};
    ranks.push_back({.rank = rank, .gpu = {test_case.gpus[rank]}});
  }
  const ChecksumComparison comparison = compare_checksums("compute.gemm", "results", sets, ranks);
  EXPECT_EQ(format_verdicts(comparison.findings), test_case.expected_verdicts);
  EXPECT_EQ(comparison.unmatched_ranks, test_case.expected_unmatched_ranks);
}
INSTANTIATE_TEST_SUITE_P(Cases, ChecksumVotes, testing::ValuesIn(vote_cases),
                         [](const auto& row) { return row.param.name; });

TEST(CorruptionTests, ReferenceErrorOnEveryGpuFails) {
  ScriptedJob job{1, 3};
  job.scripts["compute.random-gemm"] = [](const ProbeRequest&) {
    return RandomGemmResult{.reference_errors = {"fp8"}};
  };
  EXPECT_EQ(job.run_stage(check_compute), "fail hardware compute.gemm 0-2 confirmed");
}

TEST(CorruptionTests, ReportsSkippedTypesAndUntestedSms) {
  ScriptedJob job{1, 2};
  job.scripts["compute.random-gemm"] = [](const ProbeRequest&) {
    return RandomGemmResult{.unsupported_types = {"fp8"}};
  };
  job.scripts["compute.multiprocessors"] = [](const ProbeRequest& request) {
    return MultiprocessorResult{100, request.rank};
  };
  EXPECT_EQ(job.run_stage(check_compute), "");
  EXPECT_THAT(job.result.lines, testing::IsSupersetOf({testing::HasSubstr("fp8 GEMM was skipped on ranks 0-1"),
                                                       testing::HasSubstr("not tested on rank 1")}));
}

TEST(CorruptionTests, SoakGeneratesNewSeedsUntilFault) {
  for (const std::string faulty_probe : {"compute.multiprocessors", "compute.random-gemm"}) {
    ScriptedJob job{1, 1};
    job.settings.soak_duration = Seconds{100};
    std::set<Json> arguments;
    job.scripts[faulty_probe] = [&](const ProbeRequest& request) -> Json {
      arguments.insert(request.group.arguments.is_object() ? request.group.arguments["seed"] : request.group.arguments);
      if (arguments.size() < 5) return {};
      if (faulty_probe == "compute.multiprocessors") return MultiprocessorResult{.faults = {{7}}};
      return RandomGemmResult{{"", {summarize_runs("fp64", {1, 2})}}};
    };
    EXPECT_THAT(job.run_stage(check_compute), testing::StartsWith("fail hardware compute."));
  }
}

class LargeGpuJob : public testing::Test, public ScriptedJob {
 protected:
  LargeGpuJob() : ScriptedJob{1, 1} {
    scripts["collectives.group-size"] = [](const ProbeRequest&) { return 1; };
    scripts["batch.memory-budget"] = [this](const ProbeRequest&) {
      return RankMemoryBudget{.usable_bytes = usable_bytes, .architecture = 89};
    };
    scripts["batch.reserve"] = [this](const ProbeRequest& to) {
      const auto request = to.group.arguments.get<Reservation>();
      const bool fits = request.slab_bytes + request.library_reserve_bytes <= usable_bytes;
      if (fits && !requested_probes.contains("batch.train")) reservation = request;
      return fits;
    };
    scripts["batch.train"] = [](const ProbeRequest&) {
      return TrainingRecord{.batch = 1, .losses = {2, 1}, .convolution_fallback_count = 2};
    };
  }

  std::int64_t usable_bytes = 0;
  Reservation reservation;
};

TEST_F(LargeGpuJob, ReservesMemoryForLazilyLoadedKernels) {
  for (const char* model : {"vit-base", "resnet-50"}) {
    for (const std::int64_t bytes : {14 * GiB, 23 * GiB}) {
      usable_bytes = bytes;
      settings.batch.config = read_model_config(settings.batch.workload.model = model);
      EXPECT_EQ(run_stage(check_batch), "");
      EXPECT_GE(reservation.library_reserve_bytes, 256 * MiB) << model;
      EXPECT_THAT(result.verbose_lines, testing::Contains(testing::HasSubstr("2 convolutions lacked workspace")));
    }
  }
}

}  // namespace
}  // namespace gpucheck
