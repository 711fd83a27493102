// The batch stage with the pytorch engine, on scripted ranks.
#include "checks/batch/pytorch_stage.hpp"

#include "checks/batch/batch_probes.hpp"
#include "checks/batch/batch_stage.hpp"
#include "tests/checks/scripted_job.hpp"

namespace gpucheck {
namespace {

class PytorchJob : public testing::Test, public ScriptedJob {
 protected:
  PytorchJob() : ScriptedJob{1, 3} {
    settings.batch.engine = Engine::pytorch;
    settings.timeout = Seconds{0.02};
    scripts["collectives.group-size"] = [](const ProbeRequest&) { return 3; };
    scripts["batch.memory-budget"] = [this](const ProbeRequest& request) { return budgets[request.rank]; };
    scripts["batch.reserve"] = [](const ProbeRequest&) { return true; };
    scripts["batch.plan"] = [this](const ProbeRequest& request) {
      planning_ranks.insert(request.rank);
      return planned;
    };
    scripts["batch.recommend"] = [](const ProbeRequest& request) {
      return Accumulation{request.group.arguments.get<BatchSearchResult>().max_batch, 1};
    };
    scripts["batch.report"] = [this](const ProbeRequest& request) {
      search_result = request.group.arguments.get<BatchSearchResult>();
      return BatchReport{.section = Json::object()};
    };
    scripts["batch.start-pytorch"] = [this](const ProbeRequest& request) {
      EXPECT_FALSE(running_trials.contains(request.rank));
      running_trials[request.rank] = last_trial = request.group.arguments.get<PytorchTrialRequest>();
      if (request.rank == 0) trial_sizes.push_back(last_trial.batch_size);
      return Empty{};
    };
    scripts["batch.poll-pytorch"] = [this](const ProbeRequest& request) {
      return get_status(request.rank, running_trials.at(request.rank).batch_size);
    };
    scripts["batch.stop-pytorch"] = [this](const ProbeRequest& request) {
      running_trials.erase(request.rank);
      if (request.options.uses_new_workers && trial_sizes.empty()) replaced_ranks.insert(request.rank);
      return Empty{};
    };
  }
  void TearDown() override { EXPECT_TRUE(running_trials.empty()); }

  static TrainingStatus make_trained_status(int rank) {
    return {.state = TrainingState::trained,
            .measurement = {.samples_per_second = 10.0 + rank, .tokens_per_sample = 4, .peak_allocated_bytes = rank}};
  }

  /// Above `max_batch`, rank 1 runs out of memory and the other ranks wait for it.
  void limit_batch_size(Index max_batch) {
    get_status = [max_batch](int rank, Index batch) {
      if (batch <= max_batch) return make_trained_status(rank);
      return TrainingStatus{.state = rank == 1 ? TrainingState::out_of_memory : TrainingState::running};
    };
  }

  std::string check_with_statuses(const TrainingStatus& rank_1_status, const TrainingStatus& other_status) {
    get_status = [=](int rank, Index) { return rank == 1 ? rank_1_status : other_status; };
    return run_stage(check_batch);
  }

  std::vector<RankMemoryBudget> budgets{3, {.usable_bytes = GiB, .context_bytes = MiB, .architecture = 80}};
  PlannedBatch planned{.max_batch = 100};
  std::function<TrainingStatus(int rank, Index batch)> get_status = [](int rank, Index) {
    return make_trained_status(rank);
  };
  RankSet planning_ranks, replaced_ranks;
  ByRank<PytorchTrialRequest> running_trials;
  PytorchTrialRequest last_trial;
  std::vector<Index> trial_sizes;
  BatchSearchResult search_result;
};

TEST_F(PytorchJob, PlansOnFirstRankAndTrainsInNewWorkers) {
  EXPECT_EQ(run_stage(check_batch), "");
  EXPECT_EQ(planning_ranks, RankSet{0});
  EXPECT_EQ(replaced_ranks, get_all_ranks());
  EXPECT_TRUE(requested_probes.contains("batch.gradients"));
  EXPECT_EQ(last_trial.memory_limit.total_bytes, GiB + MiB);
  EXPECT_FALSE(last_trial.spans_hosts);
  const Json& confirmation = report.sections["batch"]["confirmation"];
  EXPECT_EQ(confirmation["batch"], 100);
  EXPECT_EQ(confirmation["samples_per_second"], 30.0);
  EXPECT_EQ(confirmation["tokens_per_second"], 120.0);
  EXPECT_EQ(confirmation["peak_allocated_bytes"], 2);
}

TEST_F(PytorchJob, TraceErrorSkipsStageExceptInBatchCommand) {
  settings.only_stages = {StageName::batch};
  planned.trace_error = "no such model";
  EXPECT_EQ(run_stage(check_batch), "");
  EXPECT_EQ(result.status, Status::skip);
  EXPECT_EQ(result.summary, "no such model");
  EXPECT_THROW(run_stage(check_batch_or_throw), UsageError);
}

TEST_F(PytorchJob, DifferentConfigFails) {
  budgets[2].config_checksum = 1;
  EXPECT_EQ(run_stage(check_batch), "fail application batch.model 2");
}

TEST_F(PytorchJob, OutOfMemoryLowersBatchSize) {
  limit_batch_size(90);
  EXPECT_EQ(run_stage(check_batch), "");
  EXPECT_EQ(trial_sizes, (std::vector<Index>{100, 95, 80}));
  EXPECT_EQ(search_result.max_batch, 80);
  EXPECT_EQ(report.sections["batch"]["confirmation"]["batch"], 80);
}

TEST_F(PytorchJob, RetriesAreBounded) {
  limit_batch_size(1);
  EXPECT_EQ(run_stage(check_batch), "fail gpu-memory batch.memory 1");
  EXPECT_EQ(trial_sizes.size(), 5);
  EXPECT_FALSE(report.sections.contains("batch"));
}

TEST_F(PytorchJob, RequestedSizeIsNotLowered) {
  settings.batch.batch_size = 100;
  const TrainingStatus cublas_error{
      .state = TrainingState::error,
      .message = "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"};
  EXPECT_EQ(check_with_statuses(cublas_error, {}), "");
  EXPECT_EQ(trial_sizes, std::vector<Index>{100});
  EXPECT_EQ(search_result.max_batch, 0);
  EXPECT_EQ(search_result.out_of_memory_ranks, RankSet{1});
}

TEST_F(PytorchJob, OnlyRealSuccessOverrulesPredictedFailure) {
  planned.max_batch = 0;
  EXPECT_EQ(run_stage(check_batch), "");
  EXPECT_EQ(search_result.max_batch, 1);
  EXPECT_EQ(check_with_statuses({.state = TrainingState::unsupported, .message = "no CUDA"}, {}), "");
  EXPECT_EQ(search_result.max_batch, 0);
  EXPECT_EQ(search_result.estimate_reason, "on rank 1, no CUDA");
}

TEST_F(PytorchJob, SharedGpuAndUnsupportedOptionAreNotTrained) {
  settings.batch.workload.training_config.sharding = Sharding::zero2;
  EXPECT_EQ(run_stage(check_batch), "");
  EXPECT_THAT(search_result.estimate_reason.value_or(""), testing::HasSubstr("zero2"));
  settings.batch.workload.training_config.sharding = Sharding::none;
  budgets[1].allocation_limit_reason = "another process uses it";
  EXPECT_EQ(run_stage(check_batch), "");
  EXPECT_THAT(search_result.estimate_reason.value_or(""), testing::HasSubstr("rank 1 must not fill its GPU"));
  EXPECT_THAT(trial_sizes, testing::IsEmpty());
}

TEST_F(PytorchJob, HangNamesRankWithLeastProgress) {
  const std::string expected = "fail unknown batch.training 1";
  EXPECT_EQ(check_with_statuses({.phase_index = 4}, {.phase_index = 5, .status_age_seconds = 9}), expected);
  EXPECT_EQ(check_with_statuses({.collective_count = 7}, {.collective_count = 8}), expected);
  EXPECT_EQ(check_with_statuses({.status_age_seconds = 9}, {}), expected);
  EXPECT_EQ(check_with_statuses({}, make_trained_status(0)), expected);
}

TEST_F(PytorchJob, ExceptionFailsUnlessModelRaisesItOnAllRanks) {
  const TrainingStatus model_error{.state = TrainingState::error, .message = "ValueError: unexpected input"};
  const TrainingStatus peer_error{.state = TrainingState::error, .message = "RuntimeError: Connection closed by peer"};
  EXPECT_EQ(check_with_statuses({.state = TrainingState::crashed}, peer_error), "fail unknown batch.training 1");
  EXPECT_EQ(check_with_statuses(model_error, {}), "fail application batch.training 1 confirmed");
  EXPECT_EQ(check_with_statuses(model_error, model_error), "warn unknown batch.unconfirmed");
  EXPECT_TRUE(search_result.estimate_reason);
  const TrainingStatus gpu_error{.state = TrainingState::error,
                                 .message = "RuntimeError: CUDA error: uncorrectable ECC error encountered"};
  EXPECT_THAT(check_with_statuses(gpu_error, gpu_error), testing::StartsWith("fail hardware batch.training"));
}

}  // namespace
}  // namespace gpucheck
