"""What can be known about a recipe's models without loading their weights."""

from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ecpo_ray.errors import InputError
from ecpo_ray.policy.adapters import stored_shapes
from ecpo_ray.policy.chat import Chat
from ecpo_ray.policy.settings import ModelSettings
from ecpo_ray.runs.recipe import Recipe


def require_packages(recipe: Recipe) -> None:
    needs = [
        (recipe.generators.backend == "vllm", "vllm", "gpu", "generators.backend"),
        (recipe.model.quantization is not None, "bitsandbytes", "qlora", "model.quantization"),
    ]
    for needed, package, extra, key in needs:
        if needed and find_spec(package) is None:
            problem = f"{package} is not installed; install ecpo-ray with the `{extra}` extra"
            raise InputError(problem, field=key)


def check_policy(model: ModelSettings) -> None:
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


def check_classifier(name: str) -> None:
    try:
        labels = AutoConfig.from_pretrained(name).num_labels
    except (OSError, ValueError) as error:
        raise _unloadable(name, error, "scorer.classifier") from error
    if labels != 1:
        raise InputError(f"the model has {labels} outputs, not one", field="scorer.classifier")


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


def _unloadable(name: str, error: Exception, key: str) -> InputError:
    cause = str(error).strip().partition("\n")[0]
    return InputError(f"cannot load {name!r}; check the name and the network. {cause}", field=key)
