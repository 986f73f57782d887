# RGDT's reward models (appendix D.3), for `ecpo warrants fit`. It has never run on a GPU.
#
#   ecpo warrants fit warrant-rm-9b --labels labels.parquet --kind warrant --out models/warrant-rm
device: cuda

task: {name: warrants}

model:
  name: Qwen/Qwen3.5-9B
  # A prompt and its response may take 16,384 tokens between them.
  max_prompt_tokens: 12288
  max_completion_tokens: 4096
  lora: {rank: 16, alpha: 32, dropout: 0.05}

sft: {epochs: 2, lr: 5e-5, warmup: 0.03, decay: cosine, batch_size: 16}
eval: {every: 100}

generators: {backend: vllm}
learner: {ranks: 4, weight_decay: 0.01, micro_batch_tokens: 16384, gradient_checkpointing: true}
