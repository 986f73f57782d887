"""Loads base weights, the same for the learner and the samplers."""

from __future__ import annotations

import gc
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel

from ecpo_ray.policy.process import kernel_cache_variables

if TYPE_CHECKING:  # the passes and their benchmark run without pydantic
    from ecpo_ray.policy.settings import Device, ModelSettings


def load_base(settings: ModelSettings, device: Device) -> PreTrainedModel:
    """The frozen base model, in NF4 under QLoRA."""
    for name, value in kernel_cache_variables().items():
        os.environ.setdefault(name, value)
    dtype = getattr(torch, settings.dtype)
    quantization = None
    if settings.quantization == "nf4":
        quantization = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    model: PreTrainedModel = AutoModelForCausalLM.from_pretrained(
        settings.name,
        revision=settings.revision,
        dtype=dtype,
        device_map=device,
        quantization_config=quantization,
    )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # bitsandbytes would repack the weights for a CPU kernel that has no backward pass.
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
    model.requires_grad_(False).eval()
    return model


def load_served_base(settings: ModelSettings, device: Device) -> PreTrainedModel:
    """The base as a sampler serves it: the learner's weights, never in a quantised form."""
    model = load_base(settings, device)
    if settings.quantization:
        model = model.dequantize(dtype=getattr(torch, settings.dtype)).eval()
    return model


def save_served_base(settings: ModelSettings, device: Device, folder: Path) -> None:
    load_served_base(settings, device).save_pretrained(folder)
    gc.collect()  # vLLM is about to claim this memory
    torch.cuda.empty_cache()


def autocast(model: PreTrainedModel) -> AbstractContextManager[object]:
    """Runs the float32 adapter in the base model's precision."""
    if model.dtype != torch.bfloat16:
        return nullcontext()
    return torch.autocast(model.device.type, torch.bfloat16)
