"""What can be known about a recipe's models without loading their weights."""

import logging
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM

from ecpo_ray.errors import InputError
from ecpo_ray.policy.adapters import stored_base, stored_shapes
from ecpo_ray.policy.chat import Chat
from ecpo_ray.policy.settings import TINY, Device, ModelSettings
from ecpo_ray.policy.stored_scorer import stored_scorer
from ecpo_ray.runs.recipe import Recipe

log = logging.getLogger(__name__)


def check_sampler(recipe: Recipe) -> None:
    model, gpus = recipe.model, recipe.generators.tensor_parallel
    if recipe.generators.backend != "vllm":
        if gpus > 1:
            problem = "only vLLM splits a model; set this to 1, or generators.backend=vllm"
            raise InputError(problem, field="generators.tensor_parallel")
        return
    if gpus > 1:
        _check_heads_divide(model, gpus)
    _require("vllm", "gpu", "generators.backend")
    if recipe.device == "cuda" and model.dtype == "float32":
        raise InputError("on a GPU, vLLM's LoRA kernels need bfloat16", field="model.dtype")
    if model.name == TINY and model.tiny.width // model.tiny.heads < 32:
        problem = "vLLM needs heads at least 32 wide; lower this, or raise model.tiny.width"
        raise InputError(problem, field="model.tiny.heads")


def check_policy(model: ModelSettings) -> None:
    if model.quantization:
        _require("bitsandbytes", "qlora", "model.quantization")
    folder = Path(model.name)
    if folder.is_dir() and not any(p.suffix in (".safetensors", ".bin") for p in folder.iterdir()):
        raise InputError(f"{folder} holds no weights; name a model's folder", field="model.name")
    try:
        chat = Chat(model)
        with torch.device("meta"):
            shell = AutoModelForCausalLM.from_config(chat.config)
    except (OSError, ValueError) as error:
        raise _unloadable(model.name, error, "model.name") from error
    if not chat.stop_ids:
        raise InputError("the model has no EOS token, so it could never stop", field="model.name")

    context = getattr(chat.config.get_text_config(), "max_position_embeddings", None)
    if context and model.max_prompt_tokens + model.max_completion_tokens > context:
        problem = f"with model.max_completion_tokens, this exceeds the model's {context} positions"
        raise InputError(problem, field="model.max_prompt_tokens")

    layers = {
        name: module
        for name, module in shell.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not shell.get_output_embeddings()
    }
    kinds = sorted({name.rpartition(".")[2] for name in layers})
    if unknown := sorted(set(model.lora.targets) - set(kinds)):
        problem = f"the model has no linear layer {unknown[0]!r}; it has {', '.join(kinds)}"
        raise InputError(problem, field="model.lora.targets")
    if model.init_adapter is not None:
        _check_adapter_fits(model.init_adapter, model, layers)
        _check_adapters_base(model.init_adapter, model.name)


def check_classifier(name: str, key: str = "scorer.classifier") -> None:
    record = stored_scorer(name)
    try:
        if record is not None:
            AutoConfig.from_pretrained(record.model.name, revision=record.model.revision)
            stored_shapes(Path(name))
        elif (labels := AutoConfig.from_pretrained(name).num_labels) != 1:
            raise InputError(f"the model has {labels} outputs, not one", field=key)
    except (OSError, ValueError, SafetensorError) as error:
        raise _unloadable(name, error, key) from error


def check_device(device: Device, key: str) -> None:
    """For a model in this process."""
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("this machine has no GPU that torch can use; use cpu", field=key)


def _check_heads_divide(model: ModelSettings, gpus: int) -> None:
    heads = kv_heads = model.tiny.heads
    if model.name != TINY:
        try:
            config = AutoConfig.from_pretrained(model.name, revision=model.revision)
        except (OSError, ValueError) as error:
            raise _unloadable(model.name, error, "model.name") from error
        heads = config.get_text_config().num_attention_heads
        kv_heads = getattr(config.get_text_config(), "num_key_value_heads", None) or heads
    # vLLM splits the key-value heads evenly, or copies each to the same number of GPUs.
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and 0 in (kv_heads % n, n % kv_heads)]
    if gpus not in sizes:
        problem = (
            f"{heads} attention heads with {kv_heads} key-value heads cannot be split "
            f"{gpus} ways; choose from {', '.join(map(str, sizes))}"
        )
        raise InputError(problem, field="generators.tensor_parallel")


def _check_adapter_fits(
    folder: Path, model: ModelSettings, layers: dict[str, torch.nn.Linear]
) -> None:
    expected = {}
    for name, layer in layers.items():
        if name.rpartition(".")[2] in model.lora.targets:
            expected[f"base_model.model.{name}.lora_A.weight"] = (
                model.lora.rank,
                layer.in_features,
            )
            expected[f"base_model.model.{name}.lora_B.weight"] = (
                layer.out_features,
                model.lora.rank,
            )
    if odd := expected.items() ^ stored_shapes(folder).items():
        problem = f"the adapter was not made for {model.name}: they differ at {min(odd)[0]}"
        raise InputError(problem, field="model.init_adapter")


def _check_adapters_base(folder: Path, name: str) -> None:
    """The same shapes do not make the same model."""
    base = stored_base(folder)
    if base in (None, name):
        return
    tokenizers = [Path(model, "tokenizer.json") for model in (str(base), name)]
    if not all(path.is_file() for path in tokenizers):
        log.warning("warning: the adapter was trained on %s, and is loaded on %s", base, name)
    elif tokenizers[0].read_bytes() != tokenizers[1].read_bytes():
        problem = f"the adapter's base has another tokenizer; set model.name={base}"
        raise InputError(problem, field="model.init_adapter")


def _require(package: str, extra: str, key: str) -> None:
    if find_spec(package) is None:
        problem = f"{package} is not installed; install ecpo-ray with the `{extra}` extra"
        raise InputError(problem, field=key)


def _unloadable(name: str, error: Exception, key: str) -> InputError:
    cause = str(error).strip().partition("\n")[0]
    return InputError(f"cannot load {name!r}; check the name and the network. {cause}", field=key)
