task:
  name: lookup:Lookup
  evidence_weight: 1.0

model:
  name: tiny
  tiny: {layers: 2}
  dtype: float32
  max_completion_tokens: 8

sft: {steps: 600, lr: 2e-3, batch_size: 16}
rl: {steps: 20, lr: 1e-4, groups_per_step: 8, max_staleness: 0}

generators: {groups_per_call: 8}
checkpoint: {every: 100}
