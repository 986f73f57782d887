"""A Hugging Face sequence classifier as a reward model."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification, AutoTokenizer

log = logging.getLogger(__name__)


class Classifier:
    """Reads text with its own tokenizer: the policy's ids would mean other words to it."""

    def __init__(self, name: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(
            name, padding_side="right", truncation_side="left"
        )
        self._model = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32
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
        batch = tokenizer(
            texts,
            add_special_tokens=not templated,
            padding=True,
            truncation=True,
            max_length=self._limit,
            return_tensors="pt",
        )
        if batch["input_ids"].shape[1] == self._limit and not self._warned:
            log.warning("warning: the scorer reads only a text's last %d tokens", self._limit)
            self._warned = True
        return np.asarray(self._model(**batch).logits[:, 0], dtype=np.float64)

    def _as_chat(self, prompt: str, answer: str) -> str:
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False))
