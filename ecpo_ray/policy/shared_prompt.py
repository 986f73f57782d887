"""Attention over packed trees, in which each prompt is stored and computed once.

A micro-batch is one row: a trunk, its branches, the next trunk, and so on. Every layer but
attention treats tokens alike, so only attention has to know. A trunk attends to itself; a branch
attends to its trunk and to itself. No mask over the whole row is ever built.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from ecpo_ray.rl.batching import MicroBatch

IMPLEMENTATION = "shared_prompt"


@dataclass(frozen=True)
class _TreeLayout:
    trunk: int
    branches: int
    """The tokens in all branches."""
    padded_GL: Tensor
    """Where each branch's tokens lie among those, padded on the right."""
    unpadded_C: Tensor
    """The inverse: where each of those tokens lies in the flattened padding."""


@dataclass(frozen=True)
class Packing:
    tokens_N: Tensor
    positions_N: Tensor
    predictors_T: Tensor
    """For each completion token, the place in the row that predicts it."""
    trees: list[_TreeLayout]


def pack(batch: MicroBatch, device: torch.device) -> Packing:
    tokens: list[int] = []
    positions: list[int] = []
    predictors: list[int] = []
    layouts = []
    for tree in batch:
        trunk, branches = len(tree.trunk), tree.branches
        tokens += tree.trunk
        positions += range(trunk)
        for sample, branch in zip(tree.samples, branches, strict=True):
            tokens += branch
            positions += range(trunk, trunk + len(branch))
            predictors += range(len(tokens) - len(sample.completion), len(tokens))
        layouts.append(_layout(trunk, [len(branch) for branch in branches], device))

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    return Packing(tensor(tokens), tensor(positions), tensor(predictors), layouts)


def _layout(trunk: int, lengths: list[int], device: torch.device) -> _TreeLayout:
    places = torch.arange(sum(lengths)).split(lengths)
    padded_GL = pad_sequence(list(places), batch_first=True, padding_value=-1)
    unpadded_C = (padded_GL.flatten() >= 0).nonzero()[:, 0]
    return _TreeLayout(
        trunk, sum(lengths), padded_GL.clamp(min=0).to(device), unpadded_C.to(device)
    )


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    sizes = [size for tree in packing.trees for size in (tree.trunk, tree.branches)]
    # Splitting, unlike slicing, has a backward pass that allocates each gradient once.
    pieces = zip(*(x[0].transpose(0, 1).split(sizes) for x in (query, key, value)), strict=True)
    outputs = []
    for tree in packing.trees:
        trunk, branches = next(pieces), next(pieces)
        if tree.trunk:
            outputs.append(_attend(*(x_PHD[None] for x_PHD in trunk), scale=scaling)[0])
        if tree.branches:
            outputs.append(_attend_branches(tree, trunk, branches, scaling))
    return torch.cat(outputs)[None], None


def _attend_branches(
    tree: _TreeLayout, trunk: tuple[Tensor, ...], branches: tuple[Tensor, ...], scale: float | None
) -> Tensor:
    rows = tree.padded_GL
    query, key, value = (
        x_CHD.index_select(0, rows.flatten()).unflatten(0, rows.shape) for x_CHD in branches
    )
    key, value = (
        torch.cat([shared_PHD.expand(len(rows), -1, -1, -1), own_GLHD], dim=1)
        for shared_PHD, own_GLHD in zip(trunk[1:], (key, value), strict=True)
    )
    return _attend(query, key, value, scale=scale).flatten(0, 1).index_select(0, tree.unpadded_C)


def _attend(*qkv_BLHD: Tensor, scale: float | None) -> Tensor:
    """Causal attention in which the queries are the last of the keys."""
    query, key, value = (x.transpose(1, 2) for x in qkv_BLHD)
    square = query.shape[2] == key.shape[2]
    return scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=None if square else causal_lower_right(query.shape[2], key.shape[2]),
        is_causal=square,
        scale=scale,
        enable_gqa=True,
    ).transpose(1, 2)


AttentionInterface.register(IMPLEMENTATION, _attention)
