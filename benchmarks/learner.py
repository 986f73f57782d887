"""The learner's forward and backward pass over one group: shared-prompt against plain.

    python benchmarks/learner.py [--prompt 600 --completion 40 --group 8] [--json]

The model has a real shape and random weights, so this needs no download, and only torch,
transformers and peft. The plain pass is transformers' own, with logits only where a completion
token is predicted. It is timed both over the whole group and a sequence at a time, and `ratio` is
against the faster of the two. The passes take turns, after a warm-up.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from ecpo_ray.policy.distribution import Decoding
from ecpo_ray.policy.loading import autocast
from ecpo_ray.policy.logprobs import LogprobPass
from ecpo_ray.policy.lora import Lora
from ecpo_ray.policy.settings import LoraSettings
from ecpo_ray.rl.batching import Tree, shared_trunk
from ecpo_ray.rl.groups import Sample

SHAPES = {
    "smollm2-135m": {
        "model_type": "llama",
        "vocab_size": 49_152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
    "qwen3-8b": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
}


def passes(model: PreTrainedModel, samples: tuple[Sample, ...]) -> dict[str, Callable[[], None]]:
    plain_attention = str(model.config._attn_implementation)
    ours = LogprobPass(model, share_prompts=True)
    assert ours.shares_prompts, ours.fallback_reason
    shared_attention = str(model.config._attn_implementation)
    tokens_GL = torch.tensor([s.prompt + s.completion for s in samples], device=model.device)
    completion = len(samples[0].completion)

    def shared() -> None:
        model.set_attn_implementation(shared_attention)
        ours([Tree(shared_trunk(samples), samples)], Decoding()).sum().backward()

    def plain(*batches: Tensor) -> None:
        model.set_attn_implementation(plain_attention)
        for tokens in batches:
            with autocast(model):
                logits = model(tokens[:, :-1], logits_to_keep=completion, use_cache=False).logits
            logits.float().log_softmax(2).gather(2, tokens[:, -completion:, None]).sum().backward()

    return {
        "shared": shared,
        "plain_group": lambda: plain(tokens_GL),
        "plain_each": lambda: plain(*tokens_GL.split(1)),
    }


def seconds(run: Callable[[], None], device: str) -> float:
    synchronise = getattr(torch, device).synchronize
    synchronise()
    start = time.perf_counter()
    run()
    synchronise()
    return time.perf_counter() - start


def peak_megabytes(run: Callable[[], None], device: str) -> float:
    """The most tensor memory that the pass adds at any moment."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        run()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return float(torch.tensor(changes).cumsum(0).max()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--prompt", type=int, default=600)
    parser.add_argument("--completion", type=int, default=40)
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[options.shape])
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype))
    Lora(model, LoraSettings())

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(torch.randint(config.vocab_size, (count,)).tolist())

    prompt = tokens(options.prompt)
    samples = tuple(Sample(prompt, tokens(options.completion)) for _ in range(options.group))
    runs = passes(model.eval(), samples)
    rounds = [{name: seconds(runs[name], device) for name in runs} for _ in range(1 + options.runs)]
    times = {name: [timed[name] for timed in rounds[1:]] for name in runs}
    results = {
        name: {
            "median_s": statistics.median(times[name]),
            "range_s": [min(times[name]), max(times[name])],
            "peak_mb": peak_megabytes(runs[name], device),
        }
        for name in runs
    }
    median = {name: statistics.median(times[name]) for name in runs}
    ratio = min(median["plain_group"], median["plain_each"]) / median["shared"]

    if options.json:
        settings = vars(options) | {"device": device, "threads": torch.get_num_threads()}
        print(json.dumps({"ratio": ratio, **results, "settings": settings}))
        return
    for name, result in results.items():
        low, high = min(times[name]), max(times[name])
        print(
            f"{name:12} {median[name]:6.2f} s ({low:.2f} to {high:.2f}) {result['peak_mb']:7.0f} MB"
        )
    print(f"ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
