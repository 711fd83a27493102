// The storage stage on scripted hosts, and its readers on a fake root. tests/e2e/storage_test.py uses real mounts.
#include <fstream>

#include "checks/storage/storage_probes.hpp"
#include "tests/checks/scripted_job.hpp"

namespace gpucheck {
namespace {

class StorageJob : public ScriptedJob {
 public:
  explicit StorageJob(int host_count) : ScriptedJob{host_count, ranks_per_host} {
    scripts["storage.key"] = [](const ProbeRequest&) { return 0U; };
    scripts["storage.limits"] = [this](const ProbeRequest&) { return limits; };
    scripts["storage.inspect"] = [this](const ProbeRequest& request) {
      return InspectionResult{{make_directory(request.rank)}};
    };
    scripts["storage.find-files"] = [this](const ProbeRequest& request) {
      for (const int writer : request.group.arguments.at(0)) {
        if (get_volume(writer / ranks_per_host) == get_volume(request.rank / ranks_per_host))
          visible_writers_[request.rank].insert(writer);
      }
      return std::vector{make_directory(request.rank).state};
    };
    scripts["storage.remove-files"] = [this](const ProbeRequest& request) {
      return std::vector{make_directory(request.rank).state};
    };
  }

  static constexpr int ranks_per_host = 2;
  ResourceLimits limits{.open_files = 1024, .hard_open_files = 4096};
  TestedDirectory directory{{.kind = DirectoryKind::output, .path = "/shared/run"},
                            {.mount = {"/shared", "nfs4", "server:/export", "/"}, .resolved_path = "/shared/run"}};
  std::function<void(int host, DirectoryState&)> modify_state = [](int, DirectoryState&) {};
  std::function<int(int host)> get_volume = [](int) { return 0; };

  std::string run_checks() {
    visible_writers_.clear();
    return run_stage(check_storage);
  }

 private:
  TestedDirectory make_directory(int rank) {
    TestedDirectory tested = directory;
    tested.state.visible_writers = visible_writers_[rank];
    modify_state(rank / ranks_per_host, tested.state);
    return tested;
  }

  ByRank<std::set<int>> visible_writers_;
};

TEST(StorageStage, TestsDirectoriesOnceForEachHost) {
  StorageJob job{512};
  int inspection_count = 0;
  job.scripts["storage.inspect"] = [&, script = job.scripts["storage.inspect"]](const ProbeRequest& request) {
    ++inspection_count;
    return script(request);
  };
  EXPECT_EQ(job.run_checks(), "");
  EXPECT_EQ(inspection_count, 512);
  EXPECT_EQ(job.report.sections["storage"]["directories"].size(), 1);
}

TEST(StorageStage, IdentifiesAnyHostWithAPrivateOutputDirectory) {
  for (int faulty_host = 0; faulty_host < 5; ++faulty_host) {
    StorageJob job{5};
    job.get_volume = [=](int host) { return host == faulty_host; };
    EXPECT_EQ(job.run_checks(),
              fmt::format("fail storage storage.output {}-{} confirmed", 2 * faulty_host, 2 * faulty_host + 1));
  }
}

TEST(StorageStage, ConfirmsNoHostIfTheOutputDirectoryIsLocalEverywhere) {
  for (const int host_count : {2, 9}) {
    StorageJob job{host_count};
    job.get_volume = [](int host) { return host; };
    EXPECT_EQ(job.run_checks(), fmt::format("fail storage storage.output 2-{}", 2 * host_count - 1));
  }
}

TEST(StorageStage, ConfirmsAHostOnlyIfItsPeersAreHealthy) {
  StorageJob pair{2};
  pair.modify_state = [](int host, DirectoryState& state) { state.has_timed_out = host == 1; };
  EXPECT_EQ(pair.run_checks(), "fail storage storage.output 2-3 confirmed");
  pair.modify_state = [](int, DirectoryState& state) { state.has_timed_out = true; };
  EXPECT_EQ(pair.run_checks(), "fail storage storage.output 0-3");

  for (const auto& [host_count, suffix] : {std::pair{2, ""}, std::pair{3, " confirmed"}}) {
    StorageJob job{host_count};
    job.directory.kind = DirectoryKind::data;
    job.directory.state.has_entries = true;
    job.modify_state = [](int host, DirectoryState& state) { state.missing_level_count = host == 1 ? 1 : 0; };
    EXPECT_EQ(job.run_checks(), fmt::format("fail storage storage.data 2-3{}", suffix));
  }
}

TEST(StorageStage, ConfirmsNoHostForAnOverloadedOrFullServer) {
  StorageJob job{4};
  job.modify_state = [](int host, DirectoryState& state) { state.has_timed_out = host != 0; };
  EXPECT_EQ(job.run_checks(), "fail storage storage.output 2-7");
  job.modify_state = [](int host, DirectoryState& state) {
    if (host == 1) state.error = FileError{ENOSPC, "writing a file"};
  };
  EXPECT_EQ(job.run_checks(), "fail storage storage.output 2-3");
}

TEST(StorageStage, ComparesFreeSpaceWithTheSizeOrElseWithTheCapacity) {
  StorageJob job{1};
  job.directory.state.space.bytes = Capacity{.total = 1000 * GiB, .available = GiB};
  EXPECT_EQ(job.run_checks(), "");
  job.directory.state.space.bytes = Capacity{.total = 1000 * GiB, .available = GiB - 1, .is_quota = true};
  EXPECT_EQ(job.run_checks(), "warn storage storage.output 0-1");
  job.directory.required_bytes = GiB - 1;
  EXPECT_EQ(job.run_checks(), "");
  job.directory.required_bytes = GiB;
  EXPECT_EQ(job.run_checks(), "fail storage storage.output 0-1");
  EXPECT_THAT(job.findings[0], HasMessage("free in the quota"));
}

TEST(StorageStage, WarnsOfASharedCompileCacheOnlyIfItIsInUse) {
  StorageJob job{2};
  job.directory.kind = DirectoryKind::triton;
  job.directory.use = DirectoryUse::installed;
  EXPECT_EQ(job.run_checks(), "note storage storage.shared-cache 0-3");
  job.directory.state.has_entries = true;
  EXPECT_EQ(job.run_checks(), "warn storage storage.shared-cache 0-3");
  // Diskless hosts mount their own directories at the same path.
  job.modify_state = [](int host, DirectoryState& state) { state.mount.root = fmt::format("/node{}", host); };
  EXPECT_EQ(job.run_checks(), "");
}

TEST(StorageStage, WarnsIfOnlySomeRanksHaveAnOption) {
  StorageJob job{2};
  job.scripts["storage.inspect"] = [&job](const ProbeRequest& request) {
    TestedDirectory directory = job.directory;
    if (request.rank != 0) directory.kind = DirectoryKind::temporary;
    return InspectionResult{{directory}};
  };
  EXPECT_EQ(job.run_checks(), "warn launcher-mismatch storage.output 2-3");
}

TEST(StorageStage, RequiresTasksForEachRankOfAHost) {
  StorageJob job{1};
  job.limits.tasks = TaskLimit{.source = TaskLimitSource::rlimit, .max_count = 200, .used_count = 72};
  job.limits.hard_processes = 4096;
  EXPECT_EQ(job.run_checks(), "");
  ++job.limits.tasks->used_count;
  EXPECT_EQ(job.run_checks(), "warn storage storage.limits 0-1");
  EXPECT_THAT(job.findings[0].fix, testing::StartsWith("ulimit -Su 4096 "));
}

class StorageReaders : public testing::Test {
 protected:
  void write_file(const fs::path& path, std::string_view content) {
    fs::create_directories((root_.get_path() / path).parent_path());
    std::ofstream{root_.get_path() / path} << content;
  }

  TemporaryDirectory root_;
};

TEST_F(StorageReaders, FindTheMountThatIsVisibleAtAPath) {
  write_file("proc/self/mountinfo",
             "3 1 0:3 / /data/hidden rw - tmpfs none rw\n"
             "4 1 0:4 /user /data rw,noexec shared:1 master:2 - nfs4 server:/export rw\n"
             "5 4 0:5 / /data/a\\040b\\134 rw - xfs /dev/sdb rw\n"
             "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
             "truncated line\n");
  const std::vector<Mount> mounts = read_mounts(root_.get_path());
  for (const auto& [path, type] : std::map<std::string, std::string>{
           {"/", "ext4"}, {"/database", "ext4"}, {"/data/hidden/file", "nfs4"}, {"/data/a b\\/file", "xfs"}}) {
    EXPECT_EQ(find_mount(mounts, path).type, type) << path;
  }
  EXPECT_TRUE(find_mount(mounts, "/data").is_noexec);
}

TEST_F(StorageReaders, ReadTheTaskLimitsOfAncestorCgroupsAndTheKernel) {
  write_file("proc/self/cgroup", "0::/pod/container\n");
  write_file("sys/fs/cgroup/pod/container/pids.max", "max\n");
  write_file("sys/fs/cgroup/pod/pids.max", "1024\n");
  write_file("sys/fs/cgroup/pod/pids.current", "1000\n");
  write_file("proc/loadavg", "0.20 0.18 0.12 1/80 11206\n");
  write_file("proc/sys/kernel/pid_max", "32768\n");
  write_file("proc/7/status", "Uid:\t100\t0\t0\t0\nThreads:\t5\n");
  write_file("proc/8/status", "Uid:\t1000\t100\t100\t100\nThreads:\t3\n");
  EXPECT_EQ(Json(read_task_limits(root_.get_path())),
            Json(std::vector<TaskLimit>{{TaskLimitSource::cgroup, 1024, 1000, "/pod"},
                                        {TaskLimitSource::pid_max, 32768, 80}}));
  EXPECT_EQ(count_user_tasks(root_.get_path(), 100), 5);
}

TEST(ListJobDirectories, FollowsEachPackagesVariables) {
  const auto list_paths = [](const Environment& environment, bool has_transformers_4) {
    const JobPackages packages{JobProgram::python, {"torch", "triton", "huggingface_hub"}, has_transformers_4};
    std::vector<std::string> paths;
    for (const JobDirectory& directory : list_job_directories({}, packages, environment, "/job"))
      paths.push_back(directory.path);
    return fmt::to_string(fmt::join(paths, " "));
  };
  EXPECT_EQ(
      list_paths({{"HOME", "/home/"}, {"USER", "a\\b"}, {"TMPDIR", ""}, {"TRANSFORMERS_CACHE", "/old"}}, false),
      "/tmp /home/.triton/cache /tmp/torchinductor_a_b /home/.cache/torch_extensions /home/.cache/huggingface/hub");
  EXPECT_EQ(list_paths({{"HOME", "/home"},
                        {"LOGNAME", "me"},
                        {"TEMP", "temp"},
                        {"TRITON_HOME", "~"},
                        {"XDG_CACHE_HOME", "/xdg"},
                        {"HF_HOME", "~/${LOGNAME}/$UNSET"},
                        {"TRANSFORMERS_CACHE", "/old"}},
                       true),
            "/job/temp /job/~/.triton/cache /job/temp/torchinductor_me /xdg/torch_extensions /home/me/$UNSET/hub /old");
}

}  // namespace
}  // namespace gpucheck
