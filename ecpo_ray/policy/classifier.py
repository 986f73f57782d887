"""A Hugging Face sequence classifier as a reward model."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ecpo_ray.policy.hub import fetch
from ecpo_ray.policy.reward_model import RewardModel
from ecpo_ray.policy.settings import Device
from ecpo_ray.policy.stored_scorer import stored_scorer

log = logging.getLogger(__name__)

_TOKENS_A_PASS = 8192


def open_classifier(name: str, device: Device) -> "Classifier | RewardModel":
    """`name` is a reward model that was fitted here, or any sequence classifier."""
    if (record := stored_scorer(name)) is None:
        fetch(name, revision=None)
        return Classifier(name, device)
    fetch(record.model.name, record.model.revision)
    return RewardModel(Path(name), record, device)


class Classifier:
    """Reads text with its own tokenizer: the policy's ids would mean other words to it."""

    def __init__(self, name: str, device: Device = "cpu") -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(
            name, padding_side="right", truncation_side="left"
        )
        self._model = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32 if device == "cpu" else torch.bfloat16, device_map=device
        ).eval()
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        # A decoder finds its last token by the pad id in its configuration, not by the mask.
        if self._model.config.pad_token_id is None:
            self._model.config.pad_token_id = self._tokenizer.pad_token_id
        self._tokenizer.pad_token_id = self._model.config.pad_token_id
        positions = getattr(self._model.config, "max_position_embeddings", None)
        self._limit = min(self._tokenizer.model_max_length, positions or 1 << 20)
        self._warned = False

    @torch.no_grad()
    def scores(self, prompts: Sequence[str], answers: Sequence[str]) -> NDArray[np.float64]:
        """The model's one logit for each prompt and answer. A long text loses its start."""
        tokenizer = self._tokenizer
        templated = tokenizer.chat_template is not None
        texts = [
            self._as_chat(prompt, answer) if templated else f"{prompt}\n{answer}"
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        rows = tokenizer(
            texts, add_special_tokens=not templated, truncation=True, max_length=self._limit
        )["input_ids"]
        if max(map(len, rows)) == self._limit and not self._warned:
            log.warning("warning: the scorer reads only a text's last %d tokens", self._limit)
            self._warned = True
        # Texts of like length share a pass, so that little of it is padding.
        left, scores = sorted(range(len(rows)), key=lambda n: -len(rows[n])), np.zeros(len(rows))
        while left:
            count = max(1, _TOKENS_A_PASS // len(rows[left[0]]))
            own, left = left[:count], left[count:]
            batch = tokenizer.pad({"input_ids": [rows[n] for n in own]}, return_tensors="pt")
            scores[own] = self._model(**batch.to(self._model.device)).logits[:, 0].tolist()
        return scores

    def _as_chat(self, prompt: str, answer: str) -> str:
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False))
