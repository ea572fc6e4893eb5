"""Measure HTTP overhead: `minigpt serve` with the `openai` client against in-process calls, in interleaved rounds."""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import httpx
import openai
import psutil

import minigpt
from benchmarks.arguments import parse_positive_integer
from benchmarks.paths import REPOSITORY_ROOT

NEW_TOKENS = 48  # per concurrent client; the single stream decodes 128
CLIENT_COUNT = 16


@contextlib.contextmanager
def start_server(options: argparse.Namespace) -> Iterator[subprocess.Popen[str]]:
    model_arguments = ["--model", options.model, "--precision", options.precision]
    command = [sys.executable, "-m", "minigpt", "serve", "--port", "0", *model_arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server
        finally:
            server.terminate()


async def request_completion(
    client: openai.AsyncOpenAI, prompt: list[int], token_count: int, disconnect: bool = False
) -> str:
    options: dict[str, Any] = {
        "max_tokens": token_count,
        "temperature": 0.8,
        "seed": 0,
        "extra_body": {"ignore_eos": True},
    }
    async with await client.completions.create(model="", prompt=prompt, stream=True, **options) as stream:
        return "" if disconnect else "".join([chunk.choices[0].text async for chunk in stream])


async def time_call(function: Callable[[], Any]) -> float:
    await asyncio.sleep(0.1)  # wait until the other process's idle threads stop spinning
    start = time.perf_counter()
    if isinstance(result := function(), Awaitable):
        await result
    return time.perf_counter() - start


async def measure_speed(model: minigpt.Model, url: str, ids: list[int], rounds: int) -> dict[str, Any]:
    client, http = openai.AsyncOpenAI(base_url=f"{url}v1", api_key="none"), httpx.AsyncClient(base_url=url, timeout=600)
    prompts = [ids[start : start + 8] for start in range(CLIENT_COUNT)]
    texts = (ids[start : start + 50] for start in itertools.count())  # no two share a cached prefix

    async def request_panels(*panels: str) -> None:
        text = next(texts)
        for panel in panels:
            (await http.post(f"explorer/{panel}", json={"ids": text})).raise_for_status().json()

    def generate_local_tokens(prompts: list[list[int]], token_count: int = NEW_TOKENS) -> Any:
        return model.generate_batch(prompts, token_count, seed=0, ignore_eos=True)

    def generate_http_tokens(prompts: list[list[int]], token_count: int = NEW_TOKENS) -> Any:
        return asyncio.gather(*(request_completion(client, prompt, token_count) for prompt in prompts))

    pairs = {
        "one stream": (lambda: generate_local_tokens(prompts[:1], 128), lambda: generate_http_tokens(prompts[:1], 128)),
        "16 streams": (lambda: generate_local_tokens(prompts), lambda: generate_http_tokens(prompts)),
        "edit": (lambda: model.logits(ids[:50]), lambda: request_panels("text")),
        "edit with lens": (lambda: model.logits(ids[:50]), lambda: request_panels("text", "lens")),
    }
    # Warm up both sides, so that no timer includes quantisation or compilation.
    generate_local_tokens(prompts, 2)
    model.logits(ids[:50])
    await generate_http_tokens(prompts, 2)
    await request_panels("text", "lens")
    results = {}
    for name, pair in pairs.items():
        times = [[await time_call(function) for function in pair] for _ in range(rounds)]
        python_seconds, http_seconds = map(statistics.median, zip(*times, strict=True))
        results[name] = {
            "python_s": python_seconds,
            "http_s": http_seconds,
            "time_ratio": http_seconds / python_seconds,
        }
        print(name, results[name], file=sys.stderr)
    return results


async def measure_memory(server: psutil.Process, url: str, ids: list[int], rounds: int) -> dict[str, Any]:
    """Measure `server`'s RSS after each of `rounds` bursts of 200 requests, of which 25% are long and disconnect."""
    client, resident_megabytes = openai.AsyncOpenAI(base_url=f"{url}v1", api_key="none", max_retries=0), []
    for _ in range(rounds + 1):
        resident_megabytes.append(round(server.memory_info().rss / 1e6))
        if len(resident_megabytes) <= rounds:
            requests = (
                request_completion(client, ids[index : index + 4], 4 if index % 4 else 4096, disconnect=index % 4 == 0)
                for index in range(200)
            )
            await asyncio.gather(*requests)
    return {"resident_mb": resident_megabytes, "health": httpx.get(f"{url}health").json()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.over_http", description=__doc__)
    parser.add_argument("workload", nargs="?", choices=["speed", "memory"], default="speed")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--rounds", type=parse_positive_integer, default=3)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "deprecated")  # the client marks the completions endpoint as deprecated
    with start_server(options) as server:
        model = minigpt.load(options.model, precision=options.precision, quantise=False)
        assert server.stdout is not None
        ids = model.encode((REPOSITORY_ROOT / "benchmarks/prompts.txt").read_text("utf-8") * 4).tolist()
        url = (server.stdout.readline() or sys.exit("the server did not start")).split()[-1]
        if options.workload == "speed":
            results = asyncio.run(measure_speed(model, url, ids, options.rounds))
        else:
            results = asyncio.run(measure_memory(psutil.Process(server.pid), url, ids, options.rounds))
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
