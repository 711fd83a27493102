// The findings of the search over a user's command, which is a shell script here.
#include "cli/commands/batch/command_search.hpp"
#include "base/files.hpp"
#include "cli/commands/batch/trial_findings.hpp"
#include "tests/support/verdicts.hpp"

namespace gpucheck {
namespace {

class CommandSearchTest : public testing::Test {
 protected:
  CommandSearchTest() {
    options.goal.until_exit = true;
    settings.batch.range.max_size = 16;
  }

  /// In `script`, $1 is the batch size, and $2 is 1 if that size was already tested. `exit_oom` simulates an OOM error.
  std::string run_search(const std::string& script) {
    const TemporaryDirectory directory;
    const std::string wrapped_script =
        R"(cd "$0"; before=0; [ ! -e $1 ] || before=1; : >$1; set $1 $before; exit_oom() { echo CUDA out of memory; exit 1; }; )" +
        script;
    options.command = {"sh", "-c", wrapped_script, directory.get_path(), "{batch}"};
    report = run_command_search(settings, options, directory.get_path(),
                                {[](std::string_view) {}, [](std::string_view, Seconds) {}, [] { return false; }});
    return format_verdicts(report.findings);
  }

  Json& get_section() { return report.sections["batch"]; }

  Settings settings{.device = DeviceKind::cpu, .memory_bytes = 64 * GiB};
  BatchOptions options;
  Report report;
};

TEST_F(CommandSearchTest, AppliesSafetyMarginOnlyAfterOutOfMemory) {
  EXPECT_EQ(run_search("true"), "");
  EXPECT_EQ(get_section()["recommended_per_gpu"], 16);
  EXPECT_EQ(run_search("[ $1 -le 10 ] || exit_oom"), "");
  EXPECT_EQ(get_section()["recommended_per_gpu"], 9);
  settings.batch.batch_size = 4;
  EXPECT_EQ(run_search("true"), "");
  EXPECT_FALSE(get_section().contains("max_per_gpu"));
}

TEST_F(CommandSearchTest, FailsIfNoSizeOrEverySizeFits) {
  EXPECT_EQ(run_search("exit_oom"), "fail gpu-memory batch.memory");
  settings.batch.range = {.min_size = max_batch_size / 2};
  EXPECT_EQ(run_search("true"), "fail application batch.command");
}

TEST_F(CommandSearchTest, FailsIfFirstTrialHangs) {
  settings.timeout = Seconds{0.1};
  EXPECT_EQ(run_search("exec sleep 60"), "fail unknown batch.hang");
}

TEST_F(CommandSearchTest, NotesInferredOutOfMemory) {
  EXPECT_EQ(run_search("[ $1 -le 10 ] || { echo CUDNN_STATUS_EXECUTION_FAILED; exit 1; }"),
            "note gpu-memory batch.disguised");
}

TEST_F(CommandSearchTest, WarnsIfConfirmationTrialFails) {
  EXPECT_EQ(run_search("[ $1$2 != 161 ] || exit_oom"), "warn gpu-memory batch.not-monotone");
  EXPECT_EQ(get_section()["recommended_per_gpu"], 14);
  EXPECT_EQ(run_search("[ $1$2 != 161 ] || { : >never; exit_oom; }; [ ! -e never ] || exit_oom"),
            "warn gpu-memory batch.not-monotone; fail gpu-memory batch.memory");
  EXPECT_EQ(run_search("[ $1$2 != 161 ]"), "fail application batch.command");
}

TEST(EvaluateLastTrial, WarnsOfIncreasingMemoryOrOomMessage) {
  const std::array<BatchTrial, 2> trials{{{1, true}, {2, false}}};
  EXPECT_EQ(format_verdicts(evaluate_last_trial({.memory_increasing = true}, trials)),
            "warn gpu-memory batch.still-growing");
  EXPECT_EQ(format_verdicts(evaluate_last_trial({.oom_message = "caught OOM"}, trials)), "");
  EXPECT_EQ(format_verdicts(evaluate_last_trial({.oom_message = "caught OOM"}, std::span{trials}.first(1))),
            "warn gpu-memory batch.mention");
}

}  // namespace
}  // namespace gpucheck
