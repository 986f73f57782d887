"""LoRA adapters as they travel and as they are stored: plain PEFT safetensors."""

import json
import mmap
from functools import cached_property
from pathlib import Path
from pickle import PickleBuffer
from typing import Any, SupportsIndex

import xxhash
from safetensors import SafetensorError, safe_open

from ecpo_ray.errors import InputError
from ecpo_ray.policy.settings import LoraSettings, ModelSettings

WEIGHTS_FILE = "adapter_model.safetensors"
CONFIG_FILE = "adapter_config.json"

# Each of these changes what the weights mean, and vLLM or the learner would not follow.
_UNSUPPORTED = (
    "use_dora",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "alora_invocation_tokens",
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Adapter:
    """One that came through Ray is a view of the object store, and brings its digest along."""

    def __init__(self, weights: bytes | memoryview) -> None:
        self._content = weights

    @property
    def weights(self) -> bytes:
        """The content of a safetensors file. Of a view, this is a copy."""
        return bytes(self._content)

    @cached_property
    def digest(self) -> str:
        """Tells versions apart, at the speed of memory. It is no defence against forgery."""
        return xxhash.xxh3_64_hexdigest(self._content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Adapter) and self.weights == other.weights

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        content = PickleBuffer(self._content) if int(protocol) >= 5 else self.weights
        return Adapter, (content,), {"digest": self.digest}

    @classmethod
    def read(cls, folder: Path) -> "Adapter":
        return cls((folder / WEIGHTS_FILE).read_bytes())

    def write(self, folder: Path, model: ModelSettings, head: bool = False) -> None:
        """With `head`, the weights include a reward model's."""
        config: dict[str, object] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model.name,
            "revision": model.revision,
            "r": model.lora.rank,
            "lora_alpha": model.lora.alpha,
            "lora_dropout": model.lora.dropout,
            "target_modules": model.lora.targets,
            "bias": "none",
        }
        if head:
            config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
        (folder / WEIGHTS_FILE).write_bytes(self._content)


def stored_digest(folder: Path) -> str:
    with (
        (folder / WEIGHTS_FILE).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        memoryview(mapped) as content,
    ):
        return Adapter(content).digest


def stored_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(folder / WEIGHTS_FILE, "numpy") as weights:
        names = weights.keys()
        return {name: tuple(weights.get_slice(name).get_shape()) for name in names}


def stored_lora(folder: Path) -> LoraSettings:
    """The rank, alpha and targets of a PEFT folder that holds plain LoRA."""
    try:
        config = _config(folder)
        targets = {name.split(".")[-3] for name in stored_shapes(folder) if ".lora_A." in name}
        lora = LoraSettings(
            rank=config["r"], alpha=config["lora_alpha"], targets=(*sorted(targets),)
        )
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(
            f"not a LoRA adapter ({error}). Name a folder with {CONFIG_FILE} and {WEIGHTS_FILE}.",
            folder,
        ) from error
    odd = [key for key in _UNSUPPORTED if config.get(key)]
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        odd.append("init_lora_weights")
    if odd:
        raise InputError("only plain LoRA is supported", folder / CONFIG_FILE, field=odd[0])
    return lora


def stored_base(folder: Path) -> str | None:
    base: str | None = _config(folder).get("base_model_name_or_path")
    return base


def _config(folder: Path) -> Any:
    return json.loads((folder / CONFIG_FILE).read_text(encoding="utf-8-sig"))
