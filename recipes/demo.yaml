task:
  name: ranking
  constrained: true
  synthetic:
    train: 3000
    dev: 300
    test: 600
    candidates: [4, 6]
    events: [1, 3]
    steps: [2, 2]
    noise: {misorder_event: 0.15}
model:
  name: tiny
  dtype: float32
  lora: {rank: 32, alpha: 64}
sft: {steps: 1200, lr: 1.5e-3, batch_size: 16}
rl: {steps: 100, lr: 2e-4, groups_per_step: 16, max_staleness: 0}
generators: {groups_per_call: 16}
