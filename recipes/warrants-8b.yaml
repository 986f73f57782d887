# Train a policy to give complete grounds, on four 80 GB GPUs. It has never run on a GPU.
#
#   ecpo train warrants-8b data=data/warrants
#   ecpo train warrants-8b data=data/warrants method=outcome
#   ecpo train warrants-8b data=data/warrants method=learned scorer.classifier=DIR scorer.device=cuda
#
# The last takes a fifth GPU.
device: cuda

task: {name: warrants}

model:
  name: Qwen/Qwen3-8B
  max_prompt_tokens: 15360
  max_completion_tokens: 1024

sft: {epochs: 1, lr: 1e-4, batch_size: 16}
rl: {steps: 200, lr: 1e-5, groups_per_step: 16, ratio: token, dynamic_sampling: true}
eval: {patience: 3}

generators: {count: 2, backend: vllm}
learner: {ranks: 2, zero_stage: 2, micro_batch_tokens: 16384, gradient_checkpointing: true}
