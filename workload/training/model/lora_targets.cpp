#include "workload/training/model/lora_targets.hpp"

#include <algorithm>
#include <functional>

#include "base/text.hpp"

namespace gpucheck {
namespace {

bool matches_target(const layers::Linear& layer, const std::string& target) {
  const std::string_view path = layer.module_path;
  return !path.empty() && (path == target || path.ends_with("." + target));
}

/// The last path component of each linear layer that satisfies `predicate`, without duplicates.
std::vector<std::string> list_module_names(const Graph& graph,
                                           const std::function<bool(const layers::Linear&)>& predicate) {
  std::vector<std::string> names;
  for (const Node& node : graph.nodes) {
    const auto* layer = std::get_if<layers::Linear>(&node.layer);
    if (layer == nullptr || layer->module_path.empty() || !predicate(*layer)) continue;
    const std::string_view name = layer->module_path.substr(layer->module_path.rfind('.') + 1);
    if (std::ranges::count(names, name) == 0) names.emplace_back(name);
  }
  return names;
}

}  // namespace

bool has_lora_adapter(const layers::Linear& layer, const TrainingConfig& training_config) {
  if (training_config.lora_rank == 0) return false;
  if (training_config.lora_targets.empty()) return !layer.module_path.empty() && !layer.is_output_embedding;
  return std::ranges::any_of(training_config.lora_targets,
                             [&](const std::string& target) { return matches_target(layer, target); });
}

std::vector<std::string> list_lora_targets(const Graph& graph, const TrainingConfig& training_config) {
  if (!training_config.lora_targets.empty()) return training_config.lora_targets;
  return list_module_names(graph,
                           [&](const layers::Linear& layer) { return has_lora_adapter(layer, training_config); });
}

void validate_lora_options(const Graph& graph, const TrainingConfig& training_config) {
  if (training_config.lora_rank == 0 &&
      (!training_config.lora_targets.empty() || training_config.lora_dropout.value_or(0) > 0)) {
    throw UsageError{"--lora-targets and --lora-dropout require --lora-rank"};
  }
  for (const std::string& target : training_config.lora_targets) {
    const auto is_match = [&](const layers::Linear& layer) { return matches_target(layer, target); };
    if (!list_module_names(graph, is_match).empty()) continue;
    throw UsageError{fmt::format(
        "--lora-targets: no linear layer is named '{}'; expected {} alone, or any of {}", to_printable(target),
        all_linear_targets, fmt::join(list_module_names(graph, [](const layers::Linear&) { return true; }), ", "))};
  }
}

}  // namespace gpucheck
