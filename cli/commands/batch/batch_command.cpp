#include "cli/commands/batch/batch_command.hpp"

#include "base/process.hpp"
#include "base/text.hpp"
#include "checks/batch/batch_stage.hpp"
#include "cli/commands/batch/command_search.hpp"
#include "cli/commands/batch/snapshot_estimate.hpp"
#include "cli/framework/shared_options.hpp"
#include "launcher/job.hpp"
#include "launcher/launch.hpp"

namespace gpucheck {
namespace {

BatchOptions& get_batch_options(CommandLine& line) { return line.get_options<BatchOptions>(); }

void add_estimate_gpus(CommandLine& line, OptionValue list) {
  for (const std::string_view name : split_option_list(list))
    get_batch_options(line).target_gpus.push_back(parse_target_gpu(name));
}

void add_snapshot_file(CommandLine& line, OptionValue text) {
  const std::size_t separator = text.find('=');
  if (separator == std::string::npos || separator + 1 == text.size())
    throw UsageError{fmt::format("expected BATCH=FILE, as in 4=snapshot.pickle, but got '{}'", text)};
  const std::string path = text.substr(separator + 1);
  get_batch_options(line).snapshots.push_back(
      {parse_integer_option(text.substr(0, separator), 1, max_batch_size), path});
  line.invocation.outputs.input_paths.push_back(path);
}

OptionList list_batch_options() {
  // clang-format off
  const OptionList mode_options{
      {"estimate", "", "compute the batch size from the memory plan, without a GPU",
       [](CommandLine& line, OptionValue) { get_batch_options(line).is_estimate = true; }},
      {"snapshot", "BATCH=FILE", "a PyTorch memory snapshot that was taken at that batch size; give two or more", add_snapshot_file, true},
      {"target-gpu", "GPU,...", "the GPU models for --estimate, or one for --snapshot, as in A100-80GB", add_estimate_gpus, true},
      {"ranks", "N", "the number of ranks for --estimate, --snapshot or COMMAND (default 1)",
       [](CommandLine& line, OptionValue value) { get_batch_options(line).rank_count = parse_integer_option(value, 1, max_ranks); }},
      {"until", "REGEX", "a trial of COMMAND succeeds when its output matches REGEX",
       [](CommandLine& line, OptionValue value) { get_batch_options(line).goal.until_pattern.emplace(value); }},
      {"trial-time", "DURATION", "a trial succeeds when COMMAND has made progress for DURATION",
       [](CommandLine& line, OptionValue value) { get_batch_options(line).goal.trial_time = parse_duration(value); }},
      {"until-exit", "", "a trial succeeds when COMMAND exits with status 0",
       [](CommandLine& line, OptionValue) { get_batch_options(line).goal.until_exit = true; }},
  };
  // clang-format on
  return concatenate_options(
      {get_device_options(), {get_program_option()}, get_workload_options(), mode_options, {get_timeout_option()}});
}

bool has_model_options(const BatchRequest& batch) {
  return batch.workload != Workload{} || batch.engine != Engine::automatic || batch.trusts_remote_code;
}

void validate_snapshot_estimate(const Settings& settings, const BatchOptions& options) {
  constexpr std::size_t max_batch_count = 8;
  if (!options.command.empty() || options.goal.has_condition() || has_model_options(settings.batch) ||
      settings.device == DeviceKind::cpu)
    throw UsageError{"--snapshot cannot be combined with a command, the model options or --device cpu"};
  std::set<Index> batches;
  for (const SnapshotFile& snapshot : options.snapshots) batches.insert(snapshot.batch);
  if (batches.size() < 2 || batches.size() > max_batch_count)
    throw UsageError{fmt::format("--snapshot needs 2 to {} different batch sizes", max_batch_count)};
  if (options.target_gpus.size() > 1 || (options.target_gpus.empty() && !settings.memory_bytes))
    throw UsageError{"--snapshot needs --memory or one --target-gpu"};
  validate_batch_range(settings.batch);
}

void validate_command_search(const Settings& settings, const BatchOptions& options) {
  if (options.is_estimate || !options.target_gpus.empty() || has_model_options(settings.batch) ||
      settings.batch.allocator.has_expandable_segments)
    throw UsageError{"--estimate and the model options cannot be combined with a command, which runs unmodified"};
  if (!settings.gpu_ids.empty() || settings.ranks_per_gpu > 1) {
    throw UsageError{
        "a command selects its own GPUs; set CUDA_VISIBLE_DEVICES instead of --gpu-ids and --ranks-per-gpu"};
  }
  if (std::ranges::none_of(options.command, [](const std::string& argument) { return contains(argument, "{batch}"); }))
    throw UsageError{"the command must contain {batch}, the placeholder for the batch size"};
  if (!options.goal.has_condition())
    throw UsageError{"a success condition is required: pass --until REGEX, --trial-time DURATION or --until-exit"};
  if (settings.device == DeviceKind::cpu && !settings.memory_bytes)
    throw UsageError{"--device cpu needs --memory, the command's memory limit"};
  validate_batch_range(settings.batch);
}

void validate_model_search(const Settings& settings, const BatchOptions& options) {
  if (options.goal.has_condition()) throw UsageError{"--until, --trial-time and --until-exit need a command after --"};
  if (!options.is_estimate && (!options.target_gpus.empty() || options.rank_count))
    throw UsageError{"--target-gpu and --ranks need --estimate"};
  if (options.is_estimate && settings.batch.workload.training_config.sharding != Sharding::none && !options.rank_count)
    throw UsageError{"--shard needs --ranks, the number of GPUs to shard over"};
}

/// Any shell may have the PyTorch-style variables, which only matter if concurrent searches could share the GPUs.
bool is_one_of_several_ranks(bool has_command) {
  const Launch launch = detect_launch_or_none(get_process_environment());
  return launch.placement.size > 1 && (has_command || launch.kind != LauncherKind::pytorch_style);
}

void finalize_batch_options(CommandLine& line) {
  Settings& settings = line.get_settings();
  BatchOptions& options = get_batch_options(line);
  settings.only_stages = {StageName::batch};
  settings.batch.always_lists_options = line.invocation.outputs.verbose;
  options.command = line.trailing_arguments;
  if (!line.operands.empty()) {
    throw UsageError{
        fmt::format("'{}' is not an option; pass a model with --model, or a command after --", line.operands.front())};
  }
  const bool has_command = !options.command.empty();
  const bool has_snapshots = !options.snapshots.empty();
  if ((has_command || has_snapshots || options.is_estimate) && is_one_of_several_ranks(has_command)) {
    throw UsageError{has_command
                         ? "run the search over a command once, with the launcher after the --, as part of the command"
                         : fmt::format("{} needs no launcher; pass the number of ranks with --ranks",
                                       has_snapshots ? "--snapshot" : "--estimate")};
  }
  if (has_snapshots) return validate_snapshot_estimate(settings, options);
  if (has_command) return validate_command_search(settings, options);
  validate_model_search(settings, options);
  load_workload_config(settings, /*starts_workers=*/!options.is_estimate);
}

int run_batch_command(CommandLine& line) {
  const Invocation& invocation = line.invocation;
  const BatchOptions& options = get_batch_options(line);
  if (!options.snapshots.empty()) {
    Reporter reporter{invocation.outputs};
    return reporter.finish_report(estimate_from_snapshots(invocation.settings, options));
  }
  if (options.is_estimate) {
    Reporter reporter{invocation.outputs};
    return reporter.finish_report(estimate_batch_size(invocation.settings, options));
  }
  if (options.command.empty()) {
    return run_job(invocation, [](Job& job) {
      job.stage_overrides[StageName::batch] = check_batch_or_throw;
      return run_stages(job);
    });
  }
  return run_with_watchdog([&](const fs::path& scratch_root) {
    Reporter reporter{invocation.outputs};
    const SearchListener listener{
        [&](std::string_view message) { reporter.show_message(message); },
        [&](std::string_view step_description, Seconds elapsed) { reporter.show_progress(step_description, elapsed); },
        is_search_interrupted};
    return reporter.finish_report(run_command_search(invocation.settings, options, scratch_root, listener));
  });
}

}  // namespace

Subcommand make_batch_command() {
  return {
      .name = "batch",
      .usage = "[LAUNCHER] gpucheck batch [OPTION...] [-- COMMAND... {batch}...]",
      .summary = "Finds the largest batch size for a model, or for your training command.",
      .examples =
          "  mpirun -n 8 gpucheck batch --model ./my-model --precision bf16-mixed --global-batch 512\n"
          "  gpucheck batch --estimate --target-gpu H100 --ranks 16 --model llama-8b --shard fsdp\n"
          "  gpucheck batch --snapshot 2=batch2.pickle --snapshot 4=batch4.pickle --target-gpu H100\n"
          "  gpucheck batch --until 'step 3' -- torchrun --nproc-per-node 8 train.py --batch {batch} --out {scratch}\n",
      .options = list_batch_options(),
      .default_options = BatchOptions{},
      .finalize_options = finalize_batch_options,
      .run_command = run_batch_command,
      .supports_launcher = true};
}

}  // namespace gpucheck
