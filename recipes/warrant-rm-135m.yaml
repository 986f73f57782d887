# A reward model that is small enough for a CPU, for `ecpo warrants fit`.
#
#   ecpo warrants fit warrant-rm-135m --labels labels.parquet --kind warrant --out models/warrant-rm
task: {name: warrants}

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_prompt_tokens: 1024
  max_completion_tokens: 256

sft: {epochs: 2, lr: 5e-4, batch_size: 8}
eval: {every: 40}
learner: {weight_decay: 0.01, micro_batch_tokens: 2048}
