"""One rank of the learner: SFT, and the clipped group-normalised update."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from ecpo_ray.errors import RunError
from ecpo_ray.policy.adapters import Adapter
from ecpo_ray.policy.chat import Chat
from ecpo_ray.policy.constraints import Constraints
from ecpo_ray.policy.distribution import Decoding
from ecpo_ray.policy.loading import load_base
from ecpo_ray.policy.logprobs import LogprobPass
from ecpo_ray.policy.lora import Lora
from ecpo_ray.policy.optimizer import Optimizer
from ecpo_ray.policy.process import limit_gpu_memory, peak_memory
from ecpo_ray.policy.settings import Device, LearnerSettings, ModelSettings
from ecpo_ray.rl.advantages import group_advantages
from ecpo_ray.rl.batching import MicroBatch, plan_micro_batches
from ecpo_ray.rl.groups import Group, Sample, Update
from ecpo_ray.rl.kl import token_kl
from ecpo_ray.rl.losses import clipped_loss, importance_weights
from ecpo_ray.rl.settings import RLSettings

Logprobs = NDArray[np.float32]


@dataclass(frozen=True)
class _Scored:
    """A member, as the policy saw it before the update."""

    old_T: Logprobs
    sampler_T: Logprobs
    kl: float
    advantage: float


class Learner:
    """Steps, `state`, `restore`, `load` and the probe are collective: all ranks call them."""

    def __init__(
        self,
        model: ModelSettings,
        settings: LearnerSettings,
        device: Device,
        seed: int,
        gpu_memory_share: float = 1.0,
    ) -> None:
        """`gpu_memory_share` is what a generator on the same GPU leaves."""
        if device == "cuda" and gpu_memory_share < 1:
            limit_gpu_memory(gpu_memory_share)
        self._settings = settings
        self._constraints = Constraints(Chat(model))
        self.model = load_base(model, device)
        torch.manual_seed(seed)
        self.lora = Lora(self.model, model.lora)
        self.model.eval()
        self.logprob_pass = LogprobPass(self.model, settings.shared_prompt)
        if settings.gradient_checkpointing:
            self.logprob_pass.enable_gradient_checkpointing()
        self._optimizer = Optimizer(self.lora.parameters, settings)
        self._reference = self.lora.snapshot()

    def sft_step(self, samples: Sequence[Sample], lr: float, seed: int) -> Update:
        """Descend on the mean negative log-likelihood of all ranks' completion tokens."""
        (tokens,) = self._optimizer.total(sum(len(sample.completion) for sample in samples))
        if not tokens:
            return Update(applied=False)
        batches = self._plan([samples])  # as one group, since they share their instructions
        loss = torch.zeros((), device=self.model.device)

        def losses() -> Iterator[Tensor]:
            for batch in batches:
                part = -self._pass(batch, Decoding()).sum() / tokens
                loss.add_(part.detach())
                yield part

        torch.manual_seed(seed)
        self.lora.set_dropout(True)
        norm = self._optimizer.update(losses(), len(batches), lr)
        self.lora.set_dropout(False)
        (total_loss,) = self._optimizer.total(float(loss))
        return Update(math.isfinite(norm), {"loss": total_loss, "grad_norm": norm})

    def begin_rl(self) -> None:
        """Freeze the present adapter as the KL reference, and forget SFT's momentum."""
        self._reference = self.lora.snapshot()
        self._optimizer.reset()

    def rl_step(self, groups: Sequence[Group], rl: RLSettings, beta: float, lr: float) -> Update:
        decoding = Decoding(rl.temperature, rl.top_p)
        batches = self._plan([[member.sample for member in group.members] for group in groups])
        scored = self._score(groups, batches, decoding, rl, beta)
        members, tokens, kl, gap = self._optimizer.total(
            len(scored),
            sum(len(s.old_T) for s in scored),
            sum(s.kl for s in scored),
            sum(float(np.abs(s.old_T - s.sampler_T).sum()) for s in scored),
        )
        if not tokens:
            return Update(applied=False)
        if gap / tokens > rl.sampler_gap_limit:
            raise RunError(
                f"the sampler's log-probs are {gap / tokens:.2f} nats a token from the learner's, "
                f"above rl.sampler_gap_limit ({rl.sampler_gap_limit}). Either the generators serve "
                "other weights, or the policy moves too far while a group waits: lower rl.lr or "
                "rl.max_staleness."
            )

        terms = members if rl.ratio == "sequence" else tokens
        loss_and_clipped = torch.zeros(2, device=self.model.device)

        def losses() -> Iterator[Tensor]:
            remaining = iter(scored)
            for batch in batches:
                part = list(islice(remaining, sum(len(tree.samples) for tree in batch)))
                loss, clipped = self._loss(self._pass(batch, decoding), part, rl)
                loss_and_clipped.add_(torch.stack([loss.detach(), clipped.float()]) / terms)
                yield loss / terms

        norms = [
            self._optimizer.update(losses(), len(batches), lr) for _ in range(rl.updates_per_step)
        ]
        loss, clipped = self._optimizer.total(*(loss_and_clipped / len(norms)).tolist())
        metrics = {
            "loss": loss,
            "grad_norm": norms[0],
            "clip_fraction": clipped,
            "sampler_gap": gap / tokens,
        }
        if beta:
            metrics["kl"] = kl / members
        return Update(any(map(math.isfinite, norms)), metrics)

    def logprobs(self, samples: Sequence[Sample], decoding: Decoding) -> list[Logprobs]:
        """The present policy's log-probs of one group's completions."""
        return self._logprobs(self._plan([samples]), decoding)

    def load(self, adapter: Adapter) -> None:
        self.lora.load(adapter)
        self._optimizer.adopt_weights()

    def state(self) -> bytes:
        """The adapter, the reference and the optimiser, as safetensors."""
        parts = {
            "adapter": self.lora.snapshot(),
            "reference": self._reference,
            "optimizer": self._optimizer.state(),
        }
        return safetensors.torch.save(
            {f"{part}/{name}": t.cpu() for part in parts for name, t in parts[part].items()}
        )

    def restore(self, state: bytes) -> None:
        parts: dict[str, dict[str, Tensor]] = {"adapter": {}, "reference": {}, "optimizer": {}}
        for key, tensor in safetensors.torch.load(state).items():
            part, name = key.split("/", 1)
            parts[part][name] = tensor
        self.lora.assign(parts["adapter"])
        self._reference = {n: t.to(self.model.device) for n, t in parts["reference"].items()}
        self._optimizer.adopt_weights()
        self._optimizer.restore(parts["optimizer"])

    def probe_all_reduce(self) -> float:
        """The seconds that the ranks take to sum a buffer of the adapter's size."""
        return self._optimizer.probe_all_reduce()

    def peak_memory(self) -> int:
        return peak_memory(self.model.device)

    def _plan(self, groups: Sequence[Sequence[Sample]]) -> list[MicroBatch]:
        budget = self._settings.micro_batch_tokens
        return plan_micro_batches(groups, budget, self.logprob_pass.shares_prompts)

    def _pass(self, batch: MicroBatch, decoding: Decoding) -> Tensor:
        masks_TW = self._constraints.replay([s for tree in batch for s in tree.samples])
        return self.logprob_pass(batch, decoding, masks_TW)

    @torch.no_grad()
    def _logprobs(self, batches: Sequence[MicroBatch], decoding: Decoding) -> list[Logprobs]:
        logprobs = []
        for batch in batches:
            lengths = [len(sample.completion) for tree in batch for sample in tree.samples]
            logprobs += [part.numpy() for part in self._pass(batch, decoding).cpu().split(lengths)]
        return logprobs

    def _score(
        self,
        groups: Sequence[Group],
        batches: Sequence[MicroBatch],
        decoding: Decoding,
        rl: RLSettings,
        beta: float,
    ) -> list[_Scored]:
        old = reference = self._logprobs(batches, decoding)
        if beta:
            with self.lora.swapped(self._reference):
                reference = self._logprobs(batches, decoding)

        scored: list[_Scored] = []
        for group in groups:
            own = slice(len(scored), len(scored) + len(group.members))
            kl_G = np.array(list(map(token_kl, old[own], reference[own])))
            advantages_G = group_advantages(group.rewards, group.weights, beta * kl_G, rl)
            sampler = [member.sampler_logprobs for member in group.members]
            scored += map(_Scored, old[own], sampler, kl_G.tolist(), advantages_G.tolist())
        return scored

    def _loss(
        self, logprobs_T: Tensor, scored: Sequence[_Scored], rl: RLSettings
    ) -> tuple[Tensor, Tensor]:
        old_T = logprobs_T.new_tensor(np.concatenate([s.old_T for s in scored]))
        sampler_T = logprobs_T.new_tensor(np.concatenate([s.sampler_T for s in scored]))
        weights_T = importance_weights(old_T, sampler_T, rl.max_importance_weight)
        advantages_S = logprobs_T.new_tensor([s.advantage for s in scored])
        lengths_S = [len(s.old_T) for s in scored]
        return clipped_loss(logprobs_T, old_T, weights_T, advantages_S, lengths_S, rl)
