"""Building masks for ragged batches of `perceive_deliberate`, and for plain causal text.

Every call gets newly drawn padding, and our time includes `bind`. Widths stay fixed within a case,
so the compiled peer keeps one kernel with constant boundaries. Each peer must first agree with us.
A first call is timed in a fresh process with empty compile caches; ours includes loading the spec.
Peak memory is the rise in resident memory during a later call, the result included.
"""

import os
import runpy
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

import perceive_graph as pg
from benchmarks.harness import Options, Row, in_fresh_process, peak_megabytes, race

Data = dict[str, torch.Tensor]
Builder = Callable[[Data], Any]

PAIRS = 4
CAUSAL = "layout: [text]\nrules: [text sees text causally]"
WINDOW = CAUSAL.replace("causally", "causally where key.pos > query.pos - 4096")
PEERS = {"dense": "the reference", "block_mask": "compiled create_block_mask"}


class Shape(NamedTuple):
    size: int
    prompt: int
    question: int
    answer: int

    @property
    def length(self) -> int:
        return self.prompt + self.question + 2 * PAIRS + self.answer

    def __str__(self) -> str:
        return f"{self.size} x {self.length:,}"

    def draw(self, device: str) -> Data:
        """Each segment of each item fills between three quarters and all of its width."""
        return {
            name: torch.arange(width, device=device)
            < torch.randint(width * 3 // 4, width + 1, (self.size, 1), device=device)
            for name, width in zip(self._fields[1:], self[1:], strict=True)
        }


TINY, SMALL = Shape(1, 230, 30, 32), Shape(8, 1_000, 64, 128)
MEDIUM, LARGE = Shape(4, 4_000, 128, 264), Shape(1, 15_000, 200, 792)
MILLION = Shape(1, 950_000, 9_992, 40_000)
MILLION_CASES = [
    ("block_mask", "LOOK/THINK"),
    ("sparsity_map", "LOOK/THINK"),
    ("sparsity_map", "window"),
    ("sparsity_map", "window, after binding"),
]
TARGETS = {
    "dense": {TINY: None, SMALL: 1, MEDIUM: 5, LARGE: 10},
    "block_mask": {SMALL: 50, MEDIUM: 200, LARGE: 500},
}


def run(options: Options) -> Iterator[Row]:
    for kind, targets in TARGETS.items():
        if kind == "dense" and options.reference is None:
            continue
        for shape, target in targets.items():
            if options.wants(case := f"{kind}, {shape}"):
                ours, theirs = _ours(kind, shape, options), _theirs(kind, shape, options)
                data = shape.draw(options.device)
                _require_agreement(ours(data), theirs(data))
                fresh = partial(shape.draw, options.device)
                times = _race(ours, theirs, fresh, options)
                yield Row(case, times[0], PEERS[kind], times[1], target)
        for shape in SMALL, LARGE:
            if options.device == "cpu" and options.wants(case := f"first {kind}, {shape}"):
                (our_time, our_peak), (their_time, their_peak) = (
                    in_fresh_process(_first_call, side, kind, shape, options)
                    for side in (_ours, _theirs)
                )
                yield Row(case, our_time, PEERS[kind], their_time)
                yield Row(f"memory, {kind}, {shape}", our_peak, PEERS[kind], their_peak, unit="MiB")
    if find_spec("attn_gym"):
        yield from _causal_rows(options)
    for kind, name in MILLION_CASES:
        if options.device == "cpu" and options.wants(case := f"memory, {kind}, {name}, {MILLION}"):
            peak, result, seconds = in_fresh_process(_million_tokens, kind, name)
            note = f"built in {seconds:.2f} s"
            yield Row(case, peak, "the result", result, 0.5, "MiB", note)


def _race(
    ours: Builder, theirs: Builder, fresh: Callable[[], Any], options: Options
) -> list[float]:
    times = race({"ours": ours, "theirs": theirs}, fresh, options.seconds, settle=options.settle)
    return list(times.values())


def _ours(kind: str, shape: Shape, options: Options) -> Builder:
    spec, build = pg.load("perceive_deliberate", pairs=PAIRS), getattr(pg, kind)
    return lambda data: build(spec.bind(**data))


def _theirs(kind: str, shape: Shape, options: Options) -> Builder:
    if kind == "block_mask":
        return _compiled_create_block_mask(shape, options.device)
    module = runpy.run_path(str(options.reference))
    layout = module["PerceiveDeliberateLayout"](shape.prompt, shape.question, PAIRS, shape.answer)
    return lambda data: module["build_perceive_deliberate_mask"](layout, *data.values())


def _compiled_create_block_mask(shape: Shape, device: str) -> Builder:
    from torch.nn.attention.flex_attention import create_block_mask

    torch.compiler.reset()
    create = torch.compile(create_block_mask, dynamic=False)
    question, latent = shape.prompt, shape.prompt + shape.question
    answer, length = latent + 2 * PAIRS, shape.length
    latents = torch.ones(shape.size, 2 * PAIRS, dtype=torch.bool, device=device)

    def build(data: Data) -> Any:
        valid = torch.cat([data["prompt"], data["question"], latents, data["answer"]], dim=1)

        def mask_mod(b: Any, h: Any, q: Any, k: Any) -> Any:
            is_latent = (q >= latent) & (q < answer)
            reads_prompt = (q < question) | (is_latent & ((q - latent) & 1 == 0))
            for_answer = (k >= answer) | ((k >= latent) & ((k - latent) & 1 == 1))
            seen = (reads_prompt & (k < question)) | ((k >= question) & (k < latent))
            seen = seen | (is_latent & (k == q - 1)) | ((q >= answer) & for_answer)
            return (seen & (k < q) & valid[b, k]) | (k == q)

        return create(mask_mod, shape.size, None, length, length, device=device)

    return build


def _require_agreement(ours: Any, theirs: Any) -> None:
    if not isinstance(ours, torch.Tensor):
        ours, theirs = ours.to_dense(), theirs.to_dense()
    if not torch.equal(ours, theirs):
        raise AssertionError("the peer builds another mask")


def _causal_rows(options: Options) -> Iterator[Row]:
    from attn_gym.masks.causal import create_causal_block_mask_fast

    spec, device = pg.loads(CAUSAL), torch.device(options.device)

    def ours(length: Any) -> Any:
        return pg.block_mask(spec.bind(text=length, device=device))

    def theirs(length: Any) -> Any:
        return create_causal_block_mask_fast(1, 1, length, length, device)

    for length in 16_000, 64_000, 256_000:
        if options.wants(case := f"block_mask, causal, 1 x {length:,}"):
            _require_agreement(ours(length), theirs(length))
            times = _race(ours, theirs, lambda n=length: n - int(torch.randint(64, ())), options)
            yield Row(case, times[0], "attn-gym's causal builder", times[1], 1)


def _first_call(
    side: Callable[..., Builder], kind: str, shape: Shape, options: Options
) -> tuple[float, float]:
    data = shape.draw("cpu")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        start = time.perf_counter()
        build = side(kind, shape, options)
        build(data)
        elapsed = time.perf_counter() - start
        return elapsed * 1e3, peak_megabytes(lambda: build(data))


def _million_tokens(kind: str, name: str) -> tuple[float, float, float]:
    """Peak memory and the size of the result in MiB, and seconds."""
    if name.startswith("window"):
        spec, data = pg.loads(WINDOW), {"text": torch.ones(1, MILLION.length, dtype=torch.bool)}
    else:
        spec, data = pg.load("perceive_deliberate", pairs=PAIRS), MILLION.draw("cpu")
    build, results = getattr(pg, kind), []
    build(spec.bind(**{segment: mask[:, :8] for segment, mask in data.items()}))
    bound = None
    if name.endswith("after binding"):
        bound = spec.bind(**data)
        _ = bound.visibility
    start = time.perf_counter()
    peak = peak_megabytes(lambda: results.append(build(bound or spec.bind(**data))))
    elapsed = time.perf_counter() - start
    (result,) = results
    if kind == "block_mask":
        parts = [*result.as_tuple(), *result.mask_mod.args]
    else:
        parts = [*result, *result.forward, *result.backward]
    return peak, sum(part.nbytes for part in parts if torch.is_tensor(part)) / 2**20, elapsed
