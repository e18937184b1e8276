"""Runs every workload under one allocator for `run.py`, and prints the figures as JSON."""

import gc
import json
import random
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

MIB = 1 << 20
SIDES = list(range(224, 769, 32))
Figures = dict[str, float]


def wait_for_turn() -> None:
    """Lets the other allocator's process run, until `run.py` answers the empty line."""
    input("\n")


def milliseconds_each(
    step: Callable[[Any], object], inputs: list[Any], warm_up: int, slices: int = 10
) -> float:
    """The host runs ahead of the GPU, as in a job, and waits only at the end of a slice."""
    for each in inputs[:warm_up]:
        step(each)
    torch.cuda.synchronize()
    timed, seconds = inputs[warm_up:], 0.0
    length = len(timed) // slices
    for first in range(0, len(timed), length):
        wait_for_turn()
        start = time.perf_counter()
        for each in timed[first : first + length]:
            step(each)
        torch.cuda.synchronize()
        seconds += time.perf_counter() - start
    return seconds * 1000 / len(timed)


def language_model(width: int, depth: int, words: int) -> nn.Module:
    block = nn.TransformerEncoderLayer(
        width, width // 64, 4 * width, activation="gelu", batch_first=True, norm_first=True
    )
    body = nn.TransformerEncoder(block, depth, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(words, width), body, nn.Linear(width, words)).cuda()


def training(width: int, depth: int, words: int, shapes: list[tuple[int, int]]) -> Figures:
    model = language_model(width, depth, words)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(shape: tuple[int, int]) -> None:
        tokens = torch.randint(words, shape, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    # cuDNN's attention plans anew for each length, which would swamp the allocator's time.
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION):
        return {"ms a step": milliseconds_each(step, shapes, 5)}


def large_training() -> Figures:
    return training(768, 12, 50_304, [(16, random.randint(128, 1024)) for _ in range(105)])


def small_training() -> Figures:
    return training(128, 4, 1000, [(8, random.randint(16, 128)) for _ in range(205)])


def graph_network_training() -> Figures:
    width = 256
    layers = nn.ModuleList(
        nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width))
        for _ in range(4)
    ).cuda()
    optimizer = torch.optim.AdamW(layers.parameters())

    def step(shape: tuple[int, int]) -> None:
        nodes, degree = shape
        state = torch.randn(nodes, width, device="cuda")
        sources, targets = torch.randint(nodes, (2, nodes * degree), device="cuda")
        for layer in layers:
            ends = torch.cat([state.index_select(0, sources), state.index_select(0, targets)], 1)
            state = state.index_add(0, targets, layer(ends), alpha=1 / degree)
        state.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    shapes = [(random.randint(5000, 40_000), random.randint(4, 16)) for _ in range(105)]
    return {"ms a step": milliseconds_each(step, shapes, 5)}


class Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.spread = nn.Conv2d(width, width, 7, padding=3, groups=width)
        layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mix = nn.Sequential(nn.LayerNorm(width), *layers)

    def forward(self, images: Any) -> Any:
        return images + self.mix(self.spread(images).movedim(1, -1)).movedim(-1, 1)


def server(in_flight: int | None) -> Callable[[tuple[int, int, int]], None]:
    """Queues numbered requests on four streams in turn. With `None`, none waits for an answer."""
    layers, previous = [], 3
    for width, depth, stride in (96, 3, 4), (192, 3, 2), (384, 9, 2), (768, 3, 2):
        layers += [nn.Conv2d(previous, width, stride, stride)]
        layers += [Residual(width) for _ in range(depth)]
        previous = width
    model = nn.Sequential(*layers).cuda().half()
    streams = [torch.cuda.Stream() for _ in range(4)]
    answers: dict[object, object] = {}
    torch.cuda.synchronize()

    def step(request: tuple[int, int, int]) -> None:
        number, batch, side = request
        stream = streams[number % 4]
        if in_flight:
            streams[(number - in_flight) % 4].synchronize()
        with torch.inference_mode(), torch.cuda.stream(stream):
            images = torch.randn(batch, 3, side, side, device="cuda", dtype=torch.half)
            answers[stream] = model(images).mean((2, 3))

    return step


def inference(in_flight: int) -> Figures:
    sides = SIDES + random.choices(SIDES, k=100)
    requests = [(number, 32, side) for number, side in enumerate(sides)]
    # One slice, because the end of each leaves every stream idle, which would flatter Millpond.
    return {"ms a step": milliseconds_each(server(in_flight), requests, len(SIDES), slices=1)}


def inference_with_mixed_batches() -> Figures:
    step = server(None)
    requests = [(number, random.randint(1, 32), random.choice(SIDES)) for number in range(120)]
    # cuDNN plans for each new shape, so the host may set the pace of the first pass.
    first = milliseconds_each(step, requests, 0)
    random.shuffle(requests)
    again = [(number, batch, side) for number, (_, batch, side) in enumerate(requests)]
    return {"ms a new shape": first, "ms a step": milliseconds_each(step, again, 0, slices=1)}


def inference_with_two_in_flight() -> Figures:
    return inference(2)


def inference_with_four_in_flight() -> Figures:
    return inference(4)


def empty() -> Figures:
    def step(sizes: Iterable[int]) -> None:
        [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]

    sizes = 1000, 40_000, 300_000, 2_000_000, 30_000_000
    milliseconds = milliseconds_each(step, [sizes] * 50_100, 100, slices=50)
    return {"ns a call": milliseconds * 1e6 / len(sizes)}


def graphs() -> Figures:
    model, pool, kept = language_model(1024, 4, 1000).half(), torch.cuda.graph_pool_handle(), []
    tokens, stream = torch.randint(1000, (32, 512), device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.inference_mode(), torch.cuda.stream(stream):
        model(tokens[:1])
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        # The largest first, as servers do, and as suits PyTorch.
        for batch in range(32, 0, -1):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream):
                kept.append((graph, model(tokens[:batch])[:, -1].argmax(-1)))
            graph.replay()
    return {"MiB held": (torch.cuda.memory_reserved() - before) / MIB}


def pinned() -> Figures:
    _tensor = torch.empty(1100 * MIB, dtype=torch.uint8, pin_memory=True)
    return {"MiB held": torch.cuda.host_memory_stats()["allocated_bytes.current"] / MIB}


def main() -> None:
    if sys.argv[1] == "millpond":
        import millpond.torch

        millpond.torch.install()
    figures = {}
    learning = small_training, large_training, graph_network_training
    serving = (
        inference_with_two_in_flight,
        inference_with_four_in_flight,
        inference_with_mixed_batches,
    )
    for workload in empty, graphs, *learning, *serving, pinned:
        wait_for_turn()
        random.seed(0)
        torch.manual_seed(0)
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        own = workload()
        for unit, value in ({"MiB held": torch.cuda.max_memory_reserved() / MIB} | own).items():
            figures[f"{workload.__name__.replace('_', ' ')}, {unit}"] = value
    print(json.dumps({"card": torch.cuda.get_device_name(), "torch": torch.__version__} | figures))


if __name__ == "__main__":
    main()
