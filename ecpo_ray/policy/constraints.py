"""Grammar masks, computed the way that vLLM's xgrammar backend computes them."""

from collections.abc import Sequence

import torch
import xgrammar
from torch import Tensor

from ecpo_ray.errors import RunError
from ecpo_ray.policy.allowed import ANYTHING, Allowed
from ecpo_ray.policy.chat import Chat
from ecpo_ray.rl.groups import Sample

_CACHE_BYTES = 256 << 20


class Constraints:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._compiler: xgrammar.GrammarCompiler | None = None

    def matcher(self, grammar: str) -> xgrammar.GrammarMatcher:
        if self._compiler is None:
            vocabulary = xgrammar.TokenizerInfo.from_huggingface(
                self._chat.tokenizer, vocab_size=self._chat.vocab_size
            )
            self._compiler = xgrammar.GrammarCompiler(
                vocabulary, max_threads=torch.get_num_threads(), cache_limit_bytes=_CACHE_BYTES
            )
        return xgrammar.GrammarMatcher(
            self._compiler.compile_grammar(grammar), override_stop_tokens=list(self._chat.stop_ids)
        )

    def next(self, matchers: Sequence[xgrammar.GrammarMatcher | None]) -> Allowed:
        """What each matcher allows now."""
        if not any(matchers):
            return ANYTHING
        masks_BW: Tensor = xgrammar.allocate_token_bitmask(len(matchers), self._chat.vocab_size)
        for row, matcher in enumerate(matchers):
            if matcher is not None:
                matcher.fill_next_token_bitmask(masks_BW, row)
        return Allowed.of(masks_BW, self._chat.vocab_size)

    def replay(self, samples: Sequence[Sample]) -> Allowed:
        """The mask under which each token of these completions was drawn."""
        if all(sample.grammar is None for sample in samples):
            return ANYTHING
        total = sum(len(sample.completion) for sample in samples)
        masks_TW: Tensor = xgrammar.allocate_token_bitmask(total, self._chat.vocab_size)
        start = 0
        for sample in samples:
            if sample.grammar is not None:
                matcher = self.matcher(sample.grammar)
                for row, token in enumerate(sample.completion, start):
                    matcher.fill_next_token_bitmask(masks_TW, row)
                    if not matcher.accept_token(token):
                        raise RunError(
                            f"the sampler drew token {token}, which its grammar forbids, so the "
                            "learner cannot replay the constraint. Check that generators and "
                            "learner have the same tokenizer and xgrammar."
                        )
            start += len(sample.completion)
        return Allowed.of(masks_TW, self._chat.vocab_size)
