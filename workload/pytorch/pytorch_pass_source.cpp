#include "workload/pytorch/pytorch_pass_source.hpp"

#include "base/text.hpp"
#include "diagnosis/secrets.hpp"
#include "workload/pytorch/job_python.hpp"
#include "workload/pytorch/job_spec.hpp"
#include "workload/pytorch/trace_cache.hpp"
#include "workload/pytorch/tracer_process.hpp"
#include "workload/pytorch/tracer_response.hpp"

namespace gpucheck {
namespace {

using TracedBatchSizes = std::array<Index, 3>;

/// Two sizes determine each line, and the third verifies it. They are coprime, so that an unaligned fit cannot mistake
/// sizes that grow for one constant size.
constexpr TracedBatchSizes small_batch_sizes{2, 3, 5};
/// A line through these is an upper bound for a size that grows faster than linearly, up to the last of them.
constexpr TracedBatchSizes large_batch_sizes{2, 63, 4097};

constexpr Seconds default_trace_timeout{120};
constexpr std::size_t max_tracer_message_length = 500;

std::string serialize_message(const ConfigJson& message) {
  return message.dump(-1, ' ', /*ensure_ascii=*/true, ConfigJson::error_handler_t::replace);
}

/// Returns everything besides the request that affects a response, or nullopt if that cannot be determined.
std::optional<std::string> describe_trace_context(const std::string& interpreter) {
  std::optional<std::string> context = describe_installed_packages(interpreter);
  if (!context) return std::nullopt;
  constexpr int fit_version = 2;  // Increment it when `fit_response` changes its result.
  *context += fmt::format("fit {} {} {}\n", fit_version, small_batch_sizes, large_batch_sizes);
  for (const auto& [name, source] : get_embedded_modules()) *context += source;
  for (const auto& [name, value] : get_process_environment()) {
    if (starts_with_any(name, {"PYTHON", "TORCH_", "TRANSFORMERS_", "USE_"})) *context += name + "=" + value + "\n";
  }
  return context;
}

/// The planner asks for options that a model may not support, or that require peft. Other errors can be transient.
bool is_permanent_error(const ConfigJson& error) {
  return error.at("kind") == "invalid_option" ||
         (error["kind"] == "missing_package" && error.value("package", ConfigJson{}) == "peft");
}

class PytorchPassSource : public PassSource {
 public:
  PytorchPassSource(BatchRequest request, TracerSettings settings)
      : request_{std::move(request)}, settings_{std::move(settings)} {}

  std::vector<PassResult> record_passes(std::span<const Workload> workloads) override {
    std::vector<PassResult> results;
    for (const Workload& workload : workloads) {
      try {
        results.push_back({std::make_shared<RecordedPass>(record_pass(workload))});
      } catch (const UsageError& error) {
        results.push_back({.error = fmt::format("--model {}: {}", workload.model, error.what())});
      } catch (const std::exception& error) {
        results.push_back({.error = fmt::format("--model {}: the trace is invalid: {}", workload.model,
                                                make_excerpt(error.what(), max_tracer_message_length))});
      }
    }
    return results;
  }

 private:
  RecordedPass record_pass(const Workload& workload) {
    if (interpreter_.empty()) locate_python();
    const ConfigJson spec = make_job_spec(request_, workload);
    const std::string cache_key = serialize_message(spec);
    const std::optional<std::string> cached_response = cache_ ? cache_->find_entry(cache_key) : std::nullopt;
    const ConfigJson response = cached_response ? ConfigJson::parse(*cached_response) : trace_and_fit(spec);
    const bool is_cacheable = !response.contains("error") || is_permanent_error(response["error"]);
    if (cache_ && !cached_response && is_cacheable) cache_->store_entry(cache_key, serialize_message(response));
    if (response.contains("error")) throw UsageError{format_tracer_error(response["error"])};
    RecordedPass pass = make_recorded_pass(response);
    if (workload.training_config.checkpointing) pass.summary.returns_kv_cache = false;  // transformers disables it.
    if (pass.summary.has_attention && response.at("attention") == "eager" && spec["attention"] != "eager")
      pass.summary.assumptions.emplace_back("eager attention, because the config selects it or the model has no other");
    return pass;
  }

  void locate_python() {
    interpreter_ = find_job_python(settings_.program);
    if (request_.trusts_remote_code) return;  // Remote code can change, and can read any file.
    if (const auto context = describe_trace_context(interpreter_)) cache_.emplace(get_process_environment(), *context);
  }

  ConfigJson trace_and_fit(const ConfigJson& spec) {
    ConfigJson response = trace_batch_sizes(spec, small_batch_sizes);
    if (response.contains("error") || fit_response(response) != FitQuality::superlinear) return response;
    response = trace_batch_sizes(spec, large_batch_sizes);
    if (!response.contains("error")) fit_response(response);
    return response;
  }

  ConfigJson trace_batch_sizes(ConfigJson request, const TracedBatchSizes& batch_sizes) {
    // Another attempt would probably take the entire timeout again.
    if (process_error_) throw UsageError{*process_error_};
    request["batch_sizes"] = batch_sizes;
    try {
      if (!tracer_) tracer_.emplace(interpreter_);
      return ConfigJson::parse(
          tracer_->send_request(serialize_message(request), settings_.timeout.value_or(default_trace_timeout)));
    } catch (const UsageError& error) {
      tracer_.reset();
      process_error_ = error.what();
      throw;
    }
  }

  [[nodiscard]] std::string format_tracer_error(const ConfigJson& error) const {
    std::string message = make_excerpt(error.at("message").get<std::string>(), max_tracer_message_length);
    if (!error.contains("package") || error["package"].is_null()) return message;
    const std::string package = make_excerpt(error["package"].get<std::string>(), max_tracer_message_length);
    return fmt::format("{}; pass the job's interpreter with --program, or run: {} -m pip install {}{}", message,
                       quote_shell_argument(interpreter_), error.at("kind") == "missing_package" ? "" : "--upgrade ",
                       quote_shell_argument(package));
  }

  BatchRequest request_;
  TracerSettings settings_;
  std::string interpreter_;
  std::optional<TraceCache> cache_;
  std::optional<TracerProcess> tracer_;
  std::optional<std::string> process_error_;  // Why the tracer failed to start, exited or timed out.
};

}  // namespace

std::shared_ptr<PassSource> make_pytorch_pass_source(const BatchRequest& request, const TracerSettings& settings) {
  return std::make_shared<PytorchPassSource>(request, settings);
}

}  // namespace gpucheck
