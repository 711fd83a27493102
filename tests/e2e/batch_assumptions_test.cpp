// The assumptions of the recommended batch size, and the inputs that select them.
#include "base/text.hpp"
#include "tests/e2e/harness.hpp"

namespace gpucheck::e2e {
namespace {

using testing::AllOf;
using testing::HasSubstr;

JobResult estimate_on_h100(const ArgumentList& options) {
  return run_gpucheck({.arguments = ArgumentList{"batch", "--estimate", "--target-gpu", "H100"} + options});
}

JobResult estimate_config(const std::string& members) {
  const TemporaryDirectory directory;
  replace_file(directory.get_path() / "config.json", "{" + members + "}");
  return estimate_on_h100({"--model", directory.get_path(), "--seq-len", "64", "--precision", "bf16"});
}

TEST(BatchAssumptions, PaddingAndTheKvCacheAreAssumedByDefault) {
  const ArgumentList options{"--model", "llama-1b", "--precision", "bf16"};
  const JobResult padded = estimate_on_h100(options);
  ASSERT_EQ(padded.status, 0) << padded;
  const Json& batch = padded.report["batch"];
  // In pytorch_memory.tsv, 15 padded samples need 79.6 GiB, which is more than an H100 has.
  EXPECT_EQ(batch["max_per_gpu"], 14);
  ASSERT_EQ(batch["workload"].value("padding_mask", false), true);
  EXPECT_EQ(batch["workload"]["use_cache"], true);
  EXPECT_THAT(padded.standard_output,
              AllOf(HasSubstr("--packed"), HasSubstr("use_cache=True"), HasSubstr("torch.compile")));
  for (const std::string assumption : batch["assumptions"]) EXPECT_THAT(padded.standard_output, HasSubstr(assumption));

  const JobResult packed = estimate_on_h100(options + ArgumentList{"--packed", "--no-kv-cache"});
  ASSERT_EQ(packed.status, 0) << packed;
  EXPECT_EQ(packed.report["batch"]["max_per_gpu"], 16);
  EXPECT_EQ(packed.report["batch"]["workload"]["padding_mask"], false);
  EXPECT_EQ(packed.report["batch"]["workload"]["use_cache"], false);
}

TEST(BatchAssumptions, TheConfigOrCheckpointingDisablesTheKvCache) {
  const auto uses_cache = [](const JobResult& result) { return result.report["batch"]["workload"].at("use_cache"); };
  EXPECT_EQ(uses_cache(estimate_config(R"("model_type": "gpt2")")), true);
  EXPECT_EQ(uses_cache(estimate_config(R"("model_type": "gpt2", "use_cache": false)")), false);
  EXPECT_EQ(uses_cache(estimate_config(R"("model_type": "bart", "use_cache": true)")), false);
  EXPECT_EQ(uses_cache(estimate_on_h100({"--model", "gpt2", "--checkpointing"})), false);
}

TEST(BatchAssumptions, DefaultEstimateIsAnUpperBoundForPackedBatches) {
  // Without a mask, fp32 attention with grouped queries is unfused, and needs more memory than with one.
  for (const std::string precision : {"fp32", "bf16-mixed"}) {
    const ArgumentList options{"--model", "llama-1b", "--precision", precision, "--batch-size", "2"};
    EXPECT_GE(estimate_on_h100(options).report["batch"]["peak_tensor_bytes"],
              estimate_on_h100(options + ArgumentList{"--packed"}).report["batch"].at("peak_tensor_bytes"));
  }
}

TEST(BatchAssumptions, LoraTargetsAllLinearLayersByDefault) {
  const ArgumentList options{"--model", "llama-8b", "--precision", "bf16", "--lora-rank", "16", "--ranks", "8"};
  const JobResult all_linear = estimate_on_h100(options);
  ASSERT_EQ(all_linear.status, 0) << all_linear;
  ASSERT_EQ(all_linear.report["batch"]["max_per_gpu"], 2);
  EXPECT_THAT(all_linear.standard_output,
              HasSubstr("all-linear: q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj\n"));
  EXPECT_EQ(all_linear.report["batch"]["workload"]["lora_targets"].size(), 7);
  EXPECT_EQ(estimate_on_h100(options + ArgumentList{"--lora-targets", "all-linear"}).report["batch"],
            all_linear.report["batch"]);

  const JobResult two_targets = estimate_on_h100(options + ArgumentList{"--lora-targets", "q_proj,v_proj", "--packed"});
  EXPECT_EQ(two_targets.report["batch"]["max_per_gpu"], 4) << two_targets;
  EXPECT_EQ(two_targets.report["batch"]["workload"]["lora_targets"], Json::array({"q_proj", "v_proj"}));

  const JobResult with_dropout = estimate_on_h100(options + ArgumentList{"--lora-dropout", "0.05"});
  EXPECT_GT(with_dropout.report["batch"]["peak_tensor_bytes"], all_linear.report["batch"]["peak_tensor_bytes"]);
}

TEST(BatchAssumptions, InvalidLoraOptionsAreRejected) {
  const std::vector<std::pair<ArgumentList, std::string>> cases{
      {{"--lora-rank", "8", "--lora-targets", "c_attn,q_proj"},
       "'q_proj'; expected all-linear alone, or any of c_attn"},
      {{"--lora-rank", "8", "--lora-targets", "attn"}, "'attn'"},
      {{"--lora-rank", "8", "--lora-targets", "c_attn,"}, "''"},
      {{"--lora-rank", "8", "--lora-dropout", "1"}, "'1' is not a probability"},
      {{"--lora-rank", "8", "--lora-dropout", "nan"}, "'nan' is not a probability"},
      {{"--lora-targets", "c_attn"}, "require --lora-rank"},
  };
  for (const auto& [options, expected_message] : cases) {
    const JobResult result = estimate_on_h100(ArgumentList{"--model", "gpt2"} + options);
    EXPECT_EQ(result.status, 2) << result;
    EXPECT_THAT(result.standard_error, HasSubstr(expected_message));
  }
}

TEST(BatchConfig, NullIsRejectedByKeyUnlessTransformersAcceptsIt) {
  const std::vector<std::pair<std::string, std::string>> rejected_keys{
      {"llama", "hidden_size"}, {"llama", "tie_word_embeddings"}, {"llama", "hidden_act"}, {"gpt2", "hidden_size"},
      {"gpt2", "attn_pdrop"},   {"bert", "layer_norm_eps"},       {"qwen3", "head_dim"},   {"resnet", "depths"}};
  for (const auto& [model_type, key] : rejected_keys) {
    const JobResult result = estimate_config(fmt::format(R"("model_type": "{}", "{}": null)", model_type, key));
    EXPECT_EQ(result.status, 2) << result;
    EXPECT_THAT(result.standard_error, HasSubstr(fmt::format(R"("{}" is null)", key)));
  }
  for (const std::string members :
       {R"("model_type": "gpt2", "n_inner": null, "pad_token_id": null, "architectures": null)",
        R"("model_type": "bert", "classifier_dropout": null, "architectures": ["BertForTokenClassification"])",
        R"("model_type": "llama", "num_hidden_layers": 2, "head_dim": null, "num_key_value_heads": null)"}) {
    const JobResult result = estimate_config(members);
    EXPECT_EQ(result.status, 0) << result;
  }
}

TEST(BatchEstimate, AGlobalBatchIsReachedExactlyIfAnyFactorizationFits) {
  const JobResult result =
      estimate_on_h100({"--model", "llama-1b", "--precision", "bf16", "--ranks", "8", "--global-batch", "136"});
  ASSERT_EQ(result.status, 0) << result;
  EXPECT_EQ(result.report["batch"]["global_batch"], 136);
  EXPECT_EQ(result.report["batch"]["accumulation_steps"], 17);
  EXPECT_THAT(result.standard_output,
              AllOf(HasSubstr("no larger divisor"), testing::Not(HasSubstr("does not divide"))));
}

TEST(BatchEstimate, SupportsBlackwellUltraMemorySizes) {
  // The totals that nvidia-smi reports.
  const std::vector<std::pair<std::string, std::int64_t>> total_bytes_by_name{{"B300", 275'040 * MiB},
                                                                              {"NVIDIA B300 SXM6 AC", 275'040 * MiB},
                                                                              {"B300-288GB", 275'040 * MiB},
                                                                              {"GB300", 284'208 * MiB}};
  for (const auto& [name, total_bytes] : total_bytes_by_name) {
    const JobResult result =
        run_gpucheck({.arguments = {"batch", "--estimate", "--model", "gpt2", "--target-gpu", name}});
    ASSERT_EQ(result.status, 0) << result;
    EXPECT_THAT(result.report["batch"]["memory"]["available_bytes"].get<std::int64_t>(),
                AllOf(testing::Lt(total_bytes), testing::Gt(total_bytes / 100 * 97)));
  }
}

}  // namespace
}  // namespace gpucheck::e2e
