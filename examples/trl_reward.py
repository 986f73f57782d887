"""ECPO's reward in TRL's GRPOTrainer.

    python examples/trl_reward.py DATA MODEL OUT [--steps 100]

DATA is a ranking data set. MODEL should have had SFT on `reward.rows("train")`.
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from ecpo_ray import RankingReward

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
for name in ("data", "model", "out"):
    parser.add_argument(name)
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()

reward = RankingReward(options.data)
on_gpu = torch.cuda.is_available()
trainer = GRPOTrainer(
    options.model,
    reward_funcs=reward,
    train_dataset=Dataset.from_list(reward.rows("train")).remove_columns("completion"),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    args=GRPOConfig(
        output_dir=options.out,
        max_steps=options.steps,
        num_generations=8,
        # The rank term is normalised within a group, so each device must hold whole groups.
        per_device_train_batch_size=16,
        max_completion_length=64,
        beta=0.05,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        logging_steps=1,
        report_to="none",
    ),
)
trainer.train()
trainer.save_model()
trainer.save_state()
