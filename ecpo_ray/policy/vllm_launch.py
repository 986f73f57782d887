"""vLLM's launch settings, as pure functions that need neither vLLM nor a GPU."""

from pathlib import Path
from typing import Any

from ecpo_ray.policy.sampler import SamplerSpec

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def engine_arguments(spec: SamplerSpec, dequantised: Path | None = None) -> dict[str, Any]:
    """Keyword arguments for `AsyncEngineArgs`. `dequantised` holds QLoRA's base weights."""
    model = spec.model
    arguments: dict[str, Any] = {
        "model": str(dequantised or model.name),
        "revision": None if dequantised else model.revision,
        "tokenizer": model.name,
        "tokenizer_revision": model.revision,
        "dtype": model.dtype,
        "max_model_len": model.max_prompt_tokens + model.max_completion_tokens,
        "enable_prefix_caching": True,
        "enable_lora": True,
        "max_lora_rank": min(rank for rank in _LORA_RANKS if rank >= model.lora.rank),
        # With fewer slots, a new version's requests wait for an old version's to end.
        "max_loras": spec.live_adapters,
        # The learner scores the distribution after the mask, the temperature and top-p.
        "logprobs_mode": "processed_logprobs",
        "structured_outputs_config": {"backend": "xgrammar"},
        # Otherwise the model's generation_config.json would supply sampling defaults.
        "generation_config": "vllm",
        "disable_log_stats": True,
    }
    if spec.device == "cuda":
        return arguments | {"gpu_memory_utilization": spec.gpu_memory_share}
    return arguments | {
        "enforce_eager": True,
        # After half a prefill vLLM rewinds the request's generator, which kills a CPU engine.
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": max(4096, arguments["max_model_len"]),
    }


def engine_environment(spec: SamplerSpec) -> dict[str, str]:
    """Defaults for variables that the user has not set."""
    variables = {
        "VLLM_NO_USAGE_STATS": "1",
        # An engine's processes share one host.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_LOGGING_LEVEL": "WARNING",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    if spec.device == "cpu":
        variables |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return variables
