"""A causal model with LoRA and a scalar head. Responses to one prompt compute it once."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from ecpo_ray.policy.adapters import Adapter
from ecpo_ray.policy.chat import Chat
from ecpo_ray.policy.loading import load_base
from ecpo_ray.policy.logprobs import LogprobPass
from ecpo_ray.policy.lora import Lora
from ecpo_ray.policy.settings import Device, LearnerSettings, LoraSettings
from ecpo_ray.policy.stored_scorer import Reads, ScorerRecord
from ecpo_ray.rl.batching import MicroBatch, families, plan_micro_batches
from ecpo_ray.rl.groups import Sample
from ecpo_ray.tasks.protocol import Prompt

HEAD = "base_model.model.score.weight"
"""As PEFT stores a sequence classifier's."""


class Target(NamedTuple):
    sample: Sample
    label: bool
    weight: float


def as_sample(chat: Chat, prompt: str, answer: str, reads: Reads) -> Sample:
    answer = answer.rstrip().rpartition("\n")[2] if reads == "last_line" else answer
    return Sample(chat.encode(Prompt(prompt)), chat.demonstration(Prompt(prompt), answer))


class HeadedLora(Lora):
    """The head is one more of the adapter's weights, so it is trained and stored with them."""

    def __init__(self, model: PreTrainedModel, settings: LoraSettings) -> None:
        super().__init__(model, settings)
        width = cast(nn.Linear, model.get_output_embeddings()).in_features
        self.parameters[HEAD] = nn.Parameter(torch.zeros(1, width, device=model.device))


def scores_of(batch: MicroBatch, passes: LogprobPass, lora: Lora) -> Tensor:
    """From the state after each answer's last token."""
    lengths = [len(sample.completion) for tree in batch for sample in tree.samples]
    return passes.hidden(batch)[np.cumsum(lengths) - 1].float() @ lora.parameters[HEAD][0]


@torch.no_grad()
def score_samples(
    samples: Sequence[Sample], passes: LogprobPass, lora: Lora, token_budget: int
) -> list[float]:
    found: dict[Sample, float] = {}
    distinct = families(list(dict.fromkeys(samples)))
    for batch in plan_micro_batches(distinct, token_budget, passes.shares_prompts):
        own = [sample for tree in batch for sample in tree.samples]
        found.update(zip(own, scores_of(batch, passes, lora).tolist(), strict=True))
    return [found[sample] for sample in samples]


class RewardModel:
    """A trained one, as the scorer serves it. It cuts no text."""

    def __init__(self, folder: Path, record: ScorerRecord, device: Device) -> None:
        self._chat, self._reads = Chat(record.model), record.reads
        model = load_base(record.model, device)
        self._lora = HeadedLora(model, record.model.lora)
        self._lora.load(Adapter.read(folder))
        self._passes = LogprobPass(model.eval(), share_prompts=True)

    def scores(self, prompts: Sequence[str], answers: Sequence[str]) -> NDArray[np.float64]:
        pairs = zip(prompts, answers, strict=True)
        samples = [as_sample(self._chat, *pair, self._reads) for pair in pairs]
        budget = LearnerSettings().micro_batch_tokens
        return np.array(score_samples(samples, self._passes, self._lora, budget))
