#include "workload/pytorch/engine_selection.hpp"

#include "base/text.hpp"
#include "workload/memory/graph_pass.hpp"
#include "workload/memory/pass_cache.hpp"
#include "workload/pytorch/job_python.hpp"
#include "workload/pytorch/lora_adapter.hpp"
#include "workload/training/model/lora_targets.hpp"
#include "workload/training/model/model.hpp"

namespace gpucheck {
namespace {

/// Throws UsageError for the faults that are evident without Python.
void validate_pytorch_request(const BatchRequest& request) {
  const TrainingConfig& training_config = request.workload.training_config;
  try {
    validate_training_config(training_config);
    if (training_config.lora_rank == 0) validate_lora_options(Graph{}, training_config);
    const ModelConfig config{request.config, request.workload};
    const bool has_model_type = !config.get_string("model_type", "").empty();
    const bool is_diffusers_model = !config.get_string("_class_name", "").empty();
    if (!config.get_string_list("architectures").empty() || has_model_type || is_diffusers_model) return;
  } catch (const UsageError& error) {
    throw UsageError{fmt::format("--model {}: {}", request.workload.model, error.what())};
  }
  static_cast<void>(build_model(request.config, request.workload));  // Its error says that the config names no model.
}

/// Throws UnsupportedModelError if only PyTorch may cover `request`, and UsageError if it is invalid.
Model build_covered_model(const BatchRequest& request, const std::optional<LoraAdapter>& adapter) {
  Workload workload = request.workload;
  if (adapter) workload.training_config.lora_targets.clear();
  Model model = build_model(request.config, workload);
  if (!adapter) return model;
  if (!adapter->is_plain()) {
    throw UnsupportedModelError{fmt::format("--model {}: the builtin engine does not support the adapter's {}",
                                            workload.model, format_list(adapter->list_extra_keys()))};
  }
  try {
    validate_lora_options(model.graph, request.workload.training_config);
  } catch (const UsageError& error) {
    throw UnsupportedModelError{error.what()};  // peft also accepts embeddings, and names that match no module.
  }
  return model;
}

void select_builtin_engine(BatchRequest& request, const Graph& graph, const std::string& program) {
  request.engine = Engine::builtin;
  if (request.workload.model.empty()) return;  // The reference model's config depends on the GPU.
  request.pass_source = std::make_shared<PassCache>(make_graph_pass_source(request.config));
  if (graph.use_cache && find_transformers_version(program) >= Version{5, 24})
    request.workload.training_config.promotes_cached_values = false;
}

}  // namespace

void select_engine(BatchRequest& request, const TracerSettings& tracer_settings) {
  const std::optional<LoraAdapter> adapter = load_lora_adapter(request.workload.model);
  resolve_lora_options(adapter, request.workload.training_config);
  if (request.engine != Engine::pytorch) {
    try {
      return select_builtin_engine(request, build_covered_model(request, adapter).graph, tracer_settings.program);
    } catch (const UnsupportedModelError&) {
      if (request.engine == Engine::builtin || request.workload.model.empty()) throw;
    }
  }
  if (request.workload.model.empty()) throw UsageError{"--engine pytorch requires --model"};
  validate_pytorch_request(request);
  request.engine = Engine::pytorch;
  request.pass_source = std::make_shared<PassCache>(make_pytorch_pass_source(request, tracer_settings));
}

}  // namespace gpucheck
