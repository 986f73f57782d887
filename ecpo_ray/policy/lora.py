"""A model's live LoRA weights, under the names that PEFT stores them by."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import safetensors.torch
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ecpo_ray.errors import RunError
from ecpo_ray.policy.adapters import Adapter
from ecpo_ray.policy.settings import LoraSettings


class Lora:
    """Adds float32 LoRA layers to `model` in place, and freezes everything else."""

    def __init__(self, model: nn.Module, settings: LoraSettings) -> None:
        config = LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,  # type: ignore[arg-type]
            lora_dropout=settings.dropout,
            target_modules=list(settings.targets),
        )
        wrapped = get_peft_model(model, config)
        self._layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
        for layer in self._layers:
            # Autocast does the casting; PEFT's own would copy each input to float32 and back.
            layer.cast_input_dtype_enabled = False
        self.parameters = {
            name.replace(".default.", "."): parameter
            for name, parameter in wrapped.named_parameters()
            if parameter.requires_grad
        }

    def snapshot(self) -> dict[str, Tensor]:
        return {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    def assign(self, weights: Mapping[str, Tensor]) -> None:
        if weights.keys() != self.parameters.keys():
            odd = min(weights.keys() ^ self.parameters.keys())
            raise RunError(f"the adapter and the model differ in their layers, such as {odd}")
        with torch.no_grad():
            for name, parameter in self.parameters.items():
                parameter.copy_(weights[name])

    @contextmanager
    def swapped(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        own = self.snapshot()
        self.assign(weights)
        try:
            yield
        finally:
            self.assign(own)

    def export(self) -> Adapter:
        weights = {name: tensor.cpu() for name, tensor in self.snapshot().items()}
        return Adapter(safetensors.torch.save(weights, metadata={"format": "pt"}))

    def load(self, adapter: Adapter) -> None:
        self.assign(safetensors.torch.load(adapter.weights))

    def set_dropout(self, enabled: bool) -> None:
        for layer in self._layers:
            layer.lora_dropout.train(enabled)
