"""The only place where text becomes token ids, and ids become text."""

from contextlib import suppress
from functools import lru_cache
from itertools import groupby

from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ecpo_ray.policy.settings import ModelSettings
from ecpo_ray.rl.groups import Tokens
from ecpo_ray.tasks.protocol import Prompt

_OPEN, _CLOSE = "<think>", "</think>"
_UNKNOWN = "\N{REPLACEMENT CHARACTER}"


class Chat:
    def __init__(self, settings: ModelSettings) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(settings.name, revision=settings.revision)
        self.config = AutoConfig.from_pretrained(settings.name, revision=settings.revision)
        self.vocab_size: int = self.config.get_text_config().vocab_size
        """The output layer's width, which may exceed the tokenizer's."""
        self.stop_ids = self._stop_ids(settings)
        self._thinking = settings.thinking
        self._known_ids = frozenset(self.tokenizer.get_vocab().values())
        # A task measures a prompt just before the engine encodes it.
        self.encode = lru_cache(maxsize=64)(self._encode)

    def demonstration(self, prompt: Prompt, answer: str) -> Tokens:
        """The ids that a policy should write to give `answer`."""
        if self._thinking:
            opened = self._render(prompt).rstrip().endswith(_OPEN)
            answer = ("" if opened else f"{_OPEN}\n") + f"\n{_CLOSE}\n\n{answer}"
        return (*self.tokenizer.encode(answer, add_special_tokens=False), self.stop_ids[0])

    def answer(self, completion: Tokens) -> str:
        """The text to verify. No token vanishes from it, apart from the stop and any thinking."""
        return self._parts(completion)[1]

    def thoughts(self, completion: Tokens) -> str:
        return self._parts(completion)[0]

    def _parts(self, completion: Tokens) -> tuple[str, str]:
        if completion and completion[-1] in self.stop_ids:
            completion = completion[:-1]
        text = "".join(
            self._decode(list(ids)) if known else _UNKNOWN * len(list(ids))
            for known, ids in groupby(completion, self._known_ids.__contains__)
        )
        if self._thinking or text.lstrip().startswith(_OPEN):
            thoughts, _, answer = text.partition(_CLOSE)
            return thoughts.strip().removeprefix(_OPEN).lstrip(), answer.lstrip()
        return "", text

    def _encode(self, prompt: Prompt) -> Tokens:
        # A chat template writes its own BOS.
        bare = self.tokenizer.chat_template is None
        return tuple(self.tokenizer.encode(self._render(prompt), add_special_tokens=bare))

    def _render(self, prompt: Prompt) -> str:
        joined = "\n\n".join(filter(None, [prompt.system, prompt.user]))
        if self.tokenizer.chat_template is None:
            return joined + "\n"
        if prompt.system:
            with suppress(TemplateError):  # some templates refuse a system message
                return self._apply_template(system=prompt.system, user=prompt.user)
        return self._apply_template(user=joined)

    def _apply_template(self, **turns: str) -> str:
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return str(
            self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=self._thinking
            )
        )

    def _decode(self, ids: list[int]) -> str:
        return str(
            self.tokenizer.decode(
                ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
            )
        )

    def _stop_ids(self, settings: ModelSettings) -> Tokens:
        """The tokenizer's EOS, then the model's others: all that is read of generation_config."""
        listed = getattr(self.config, "eos_token_id", None)
        with suppress(OSError):
            stored = GenerationConfig.from_pretrained(
                settings.name, revision=settings.revision or "main"
            )
            listed = stored.eos_token_id
        ids = [self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        return tuple(dict.fromkeys(token for token in ids if token is not None))
