#include "report/reporter.hpp"

#include <unistd.h>

#include <cstring>

#include "base/files.hpp"
#include "base/host_list.hpp"
#include "base/process.hpp"
#include "base/text.hpp"
#include "diagnosis/secrets.hpp"
#include "report/formats.hpp"
#include "report/json_value.hpp"
#include "report/waivers.hpp"

namespace gpucheck {
namespace {

std::string render_file(Format format, const Report& report) {
  switch (format) {
    case Format::json:
      return to_json_text(make_report_json(report), 2) + "\n";
    case Format::junit:
      return render_junit(report);
    case Format::prometheus:
      return render_prometheus(report);
    case Format::html:
      return render_html(report);
    case Format::bad_hosts:
      break;
  }
  const std::string hosts = format_hosts(find_bad_hosts(report));
  return hosts.empty() ? hosts : to_printable(hosts) + "\n";
}

void print_error(std::string_view message) {
  write_all_bytes(STDERR_FILENO, fmt::format("gpucheck: {}\n", to_printable(get_process_secrets().mask_text(message))));
}

/// Returns the report with its stages keyed by name and by index. An index always selects the same stage, so the
/// storage stage, which runs between stages that had consecutive indices, has the last one.
Json make_json_with_stage_keys(const Report& report) {
  Json json = make_report_json(report);
  Json::array_t stages = json.value("stages", Json::array_t{});
  std::ranges::stable_partition(stages, [](const Json& stage) { return get_json_text(stage, "name") != "storage"; });
  Json& stages_by_key = json["stages"] = Json::object();
  for (std::size_t index = 0; index < stages.size(); ++index) {
    stages_by_key[get_json_text(stages[index], "name")] = stages[index];
    stages_by_key[std::to_string(index)] = stages[index];
  }
  return json;
}

void print_value(const Report& report, const std::string& key) {
  const Json json = key.starts_with("stages.") ? make_json_with_stage_keys(report) : make_report_json(report);
  if (get_json_value(json, key).is_null()) throw UsageError{fmt::format("--print: this run's report has no '{}'", key)};
  if (!write_all_bytes(STDOUT_FILENO, to_printable(get_json_text(json, key)) + "\n")) {
    throw UsageError{fmt::format("--print: cannot write to standard output: {}", std::strerror(errno))};
  }
}

}  // namespace

Reporter::Reporter(OutputOptions options, bool may_be_terminal)
    : options_{std::move(options)}, outputs_{validate_outputs(options_)} {
  const bool is_stdout_taken = options_.print_key || std::ranges::any_of(outputs_, [](const Output& output) {
                                 return output.descriptor == STDOUT_FILENO;
                               });
  command_text_descriptor_ = is_stdout_taken ? STDERR_FILENO : STDOUT_FILENO;
  text_descriptor_ = options_.shows_stages ? command_text_descriptor_ : STDERR_FILENO;
  const Environment environment = get_process_environment();
  on_terminal_ = may_be_terminal && ::isatty(text_descriptor_) != 0 && find_env_variable(environment, "TERM") != "dumb";
  style_ = {.color = on_terminal_ && find_env_variable(environment, "NO_COLOR").value_or("").empty(),
            .verbose = options_.verbose,
            .quiet = options_.quiet};

  Report incomplete_report{
      .findings = {{.check = "launch.incomplete",
                    .summary = "incomplete: gpucheck is still running, or was killed before it could report",
                    .fix = "check the launcher's output, and run gpucheck again"}}};
  record_command(incomplete_report);
  // Write every file even after an error, so that a full disk leaves no stale passing report.
  std::string first_error;
  for (const Output& output : outputs_) {
    try {
      if (!output.is_stream) write_output(output, render_file(output.format, incomplete_report));
    } catch (const UsageError& error) {
      if (first_error.empty()) first_error = error.what();
    }
  }
  if (!first_error.empty()) throw UsageError{first_error};
}

void Reporter::record_command(Report& report) const {
  // A saved report that is rendered again keeps its original command.
  if (!options_.command.empty() && options_.command != "report") report.command = options_.command;
}

void Reporter::print_text(std::string_view text, int descriptor) {
  if (text.empty()) return;
  if (std::exchange(progress_shown_, false)) write_all_bytes(text_descriptor_, "\r\x1b[K");
  // With 2>&-, the caller has chosen to discard the text that accompanies the requested output.
  if (!write_all_bytes(descriptor, text) && (descriptor != STDERR_FILENO || errno != EBADF)) print_error_ = errno;
  last_print_ = Clock::now();
}

void Reporter::show_stages(const Report& report) {
  // Copy only the printed members, because copying and masking a large report is slow.
  Report shown{.device = report.device, .version = report.version};
  for (const StageReport& stage : report.stages) {
    shown.stages.push_back({stage.name, stage.status, stage.seconds, stage.summary, stage.lines});
    if (style_.verbose) shown.stages.back() = stage;
  }
  if (stages_shown_ == 0) shown.ranks = report.ranks;
  print_new_stages(mask_report_secrets(std::move(shown)));
}

void Reporter::print_new_stages(const Report& report) {
  for (const StageReport& stage : report.stages) style_.name_width = std::max(style_.name_width, stage.name.size());
  for (; options_.shows_stages && stages_shown_ < report.stages.size(); ++stages_shown_) {
    if (stages_shown_ == 0) print_text(render_heading(report, style_));
    print_text(render_stage(report.stages[stages_shown_], style_));
  }
}

void Reporter::show_progress(std::string_view step_description, Seconds elapsed) {
  constexpr Seconds terminal_interval{1};
  constexpr Seconds log_interval{10};
  constexpr std::size_t max_description_length = 60;  // A line that wraps cannot be erased.
  if (style_.quiet || get_elapsed_time(last_print_) < (on_terminal_ ? terminal_interval : log_interval)) return;
  const std::string line =
      fmt::format("  ...   {} ({:.0f} s)", make_excerpt(step_description, max_description_length), elapsed.count());
  if (on_terminal_) {
    print_text(line);
    progress_shown_ = true;
  } else {
    write_all_bytes(STDERR_FILENO, line + "\n");
    last_print_ = Clock::now();
  }
}

void Reporter::show_message(std::string_view message) {
  if (!style_.quiet) print_text(fmt::format("  ...   {}\n", to_printable(get_process_secrets().mask_text(message))));
}

void Reporter::show_text(std::string_view printable_text) {
  if (!style_.quiet) print_text(get_process_secrets().mask_text(printable_text), command_text_descriptor_);
}

int Reporter::finish_report(Report report) {
  std::ranges::stable_sort(report.findings, std::greater{}, &Finding::severity);
  return finish_report_with_text(std::move(report), [this](const Report& masked_report) {
    print_new_stages(masked_report);
    return options_.shows_stages || !masked_report.findings.empty() ? render_conclusion(masked_report, style_) : "";
  });
}

int Reporter::finish_report_with_text(Report report, const std::function<std::string(const Report&)>& render) {
  if (options_.strict) report.is_strict = true;
  record_command(report);
  report = mask_report_secrets(std::move(report));
  const std::string text = render(report);
  // Write the files first: a launcher that is terminating the job leaves little time, and a full pipe can block.
  const bool written = write_outputs(report);
  print_text(text);
  if (print_error_ != 0 && print_error_ != EPIPE)
    print_error(fmt::format("cannot print the report: {}", std::strerror(print_error_)));
  const bool has_failed = !written || print_error_ != 0 || has_run_failed(report);
  clear_json(report.sections);
  return has_failed ? 1 : 0;
}

bool Reporter::write_outputs(const Report& report) {
  bool written = true;
  const auto try_write = [&](const auto& write) {
    try {
      write();
    } catch (const UsageError& error) {
      print_error(error.what());
      written = false;
    }
  };
  for (const Output& output : outputs_) {
    try_write([&] {
      require_replaceable(output);
      write_output(output, render_file(output.format, report));
    });
  }
  if (options_.print_key) try_write([&] { print_value(report, *options_.print_key); });
  return written;
}

}  // namespace gpucheck
