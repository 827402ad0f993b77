"""How long a plan takes, in what-ifs: `python -m benchmarks.plans`."""

import itertools
import time

import transformers

import memviz
from benchmarks.large import GPT2, LLAMA_7B, profile_on_meta
from benchmarks.speed import median_seconds

CASES = [
    ("GPT-2 small", GPT2, "T4", 32, 1024),
    ("GPT-2 small", GPT2, "2GiB", 8, 1024),
    ("Llama-2-7B", LLAMA_7B, "A100-80GB", 8, 2048),
    ("Llama-2-7B", LLAMA_7B, "A100-40GB", 8, 2048),
    ("Llama-2-7B", LLAMA_7B, "RTX 4090", 8, 2048),
    ("Llama-2-7B", LLAMA_7B, "8GiB", 8, 2048),
]


def report(name: str, config: transformers.PretrainedConfig, device: str, batch: int, seq: int) -> None:
    profile, sizes = profile_on_meta(config, device, seq).what_if(batch=batch), itertools.count(batch + 1)
    (what_if,) = median_seconds(lambda: profile.what_if(batch=next(sizes)).peak_bytes, repeats=3)
    start = time.perf_counter()
    try:
        ways = len(profile.plan())
    except memviz.MemvizError:
        ways = 0
    seconds = time.perf_counter() - start
    print(f"| {name}, {batch} × {seq} | {device} | {ways} | {seconds:.1f} | {seconds / what_if:.0f} |", flush=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print("| Step | Device | Ways | Seconds | In what-ifs |\n|---|---|---|---|---|")
    for case in CASES:
        report(*case)
