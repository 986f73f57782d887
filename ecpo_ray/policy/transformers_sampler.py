"""A sampler for machines without vLLM. It prefills each distinct prompt of a call once."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
import xgrammar
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from ecpo_ray.policy.adapters import Adapter
from ecpo_ray.policy.chat import Chat
from ecpo_ray.policy.constraints import Constraints
from ecpo_ray.policy.distribution import Decoding, log_distribution
from ecpo_ray.policy.loading import autocast, load_served_base
from ecpo_ray.policy.lora import Lora
from ecpo_ray.policy.sampler import Request, Sampled, SamplerSpec
from ecpo_ray.rl.groups import Member, Sample, Tokens


@dataclass
class _Draft:
    """A completion under way. Its own generator makes it independent of its neighbours."""

    request: Request
    random: np.random.Generator
    matcher: xgrammar.GrammarMatcher | None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self.matcher is not None:
            self.matcher.accept_token(token)


@dataclass(frozen=True)
class _Rows:
    """The model's state for the completions that have not ended."""

    logits_BV: Tensor
    cache: Cache
    mask_BL: Tensor

    def select(self, rows: Sequence[int]) -> "_Rows":
        index = torch.tensor(rows, device=self.mask_BL.device)
        self.cache.reorder_cache(index)  # type: ignore[arg-type]
        return _Rows(self.logits_BV[index], self.cache, self.mask_BL[index])


class TransformersSampler:
    def __init__(self, spec: SamplerSpec) -> None:
        self._chat = Chat(spec.model)
        self._constraints = Constraints(self._chat)
        self._limit = spec.model.max_completion_tokens
        self._model = load_served_base(spec.model, spec.device)
        self._lora = Lora(self._model, spec.model.lora)
        self._model.eval()
        self._newest: Adapter | None = None
        self._loaded: Adapter | None = None
        self._digest = self._lora.export().digest
        # One thread owns the model, so that an adapter never changes in mid-completion.
        self._thread = ThreadPoolExecutor(max_workers=1)

    async def load(self, adapter: Adapter) -> None:
        self._newest = adapter

    async def sample(self, requests: Sequence[Request], decoding: Decoding) -> Sampled:
        return await asyncio.wrap_future(self._thread.submit(self._sample, requests, decoding))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _sample(self, requests: Sequence[Request], decoding: Decoding) -> Sampled:
        if (newest := self._newest) is not None and newest is not self._loaded:
            self._lora.load(newest)
            self._loaded, self._digest = newest, self._lora.export().digest
        drafts = [
            _Draft(
                request,
                np.random.default_rng(request.seed),
                None if request.grammar is None else self._constraints.matcher(request.grammar),
            )
            for request in requests
        ]
        with torch.no_grad(), autocast(self._model):
            self._decode(drafts, decoding)
        return Sampled([self._member(draft) for draft in drafts], self._digest)

    def _decode(self, drafts: list[_Draft], decoding: Decoding) -> None:
        prompts = list(dict.fromkeys(draft.request.prompt for draft in drafts))
        rows = self._prefill(prompts).select([prompts.index(d.request.prompt) for d in drafts])
        for length in range(1, self._limit + 1):
            tokens_B = self._draw(rows.logits_BV, drafts, decoding)
            going = [i for i, d in enumerate(drafts) if d.tokens[-1] not in self._chat.stop_ids]
            if not going or length == self._limit:
                return
            if len(going) < len(drafts):
                rows, tokens_B = rows.select(going), tokens_B[going]
                drafts = [drafts[i] for i in going]
            mask_BL = torch.nn.functional.pad(rows.mask_BL, (0, 1), value=1)
            rows = self._forward(tokens_B[:, None], mask_BL, rows.cache)

    def _prefill(self, prompts: Sequence[Tokens]) -> _Rows:
        rows = [torch.tensor(prompt, device=self._model.device) for prompt in prompts]
        tokens_BL = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        return self._forward(tokens_BL.clamp(min=0), (tokens_BL >= 0).long(), cache=None)

    def _forward(self, tokens_BN: Tensor, mask_BL: Tensor, cache: Cache | None) -> _Rows:
        positions_BN = (mask_BL.cumsum(1) - 1).clamp(min=0)[:, -tokens_BN.shape[1] :]
        output = self._model(
            input_ids=tokens_BN,
            attention_mask=mask_BL,
            position_ids=positions_BN,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return _Rows(output.logits[:, -1], output.past_key_values, mask_BL)

    def _draw(self, logits_BV: Tensor, drafts: Sequence[_Draft], decoding: Decoding) -> Tensor:
        masks_BW = self._constraints.next_masks([draft.matcher for draft in drafts])
        masks_BW = None if masks_BW is None else masks_BW.to(logits_BV.device)
        logprobs_BV = log_distribution(logits_BV, decoding, masks_BW)
        if decoding.temperature == 0:
            tokens_B = logprobs_BV.argmax(1)
        else:
            cumulative_BV = logprobs_BV.exp().cumsum(1, dtype=torch.float64)
            draws_B1 = cumulative_BV.new_tensor([[draft.random.random()] for draft in drafts])
            draws_B1 *= cumulative_BV[:, -1:]
            tokens_B = torch.searchsorted(cumulative_BV, draws_B1, right=True)[:, 0]
        logprobs_B = logprobs_BV.gather(1, tokens_B[:, None])[:, 0]
        for draft, *drawn in zip(drafts, tokens_B.tolist(), logprobs_B.tolist(), strict=True):
            draft.append(*drawn)
        return tokens_B

    def _member(self, draft: _Draft) -> Member:
        completion = tuple(draft.tokens)
        return Member(
            Sample(draft.request.prompt, completion, draft.request.grammar),
            np.array(draft.logprobs, dtype=np.float32),
            truncated=completion[-1] not in self._chat.stop_ids,
            answer=self._chat.answer(completion),
        )
