"""What `perceive-graph doctor` reports: versions, each path's self-check, and some timings."""

import platform
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.lower import lower
from perceive_graph.compiler.registry import ATTENTION_PATHS, names_in
from perceive_graph.compiler.spec import load
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.runtime.dispatch.choice import Attention
from perceive_graph.runtime.dispatch.self_check import Case, objection

_PACKAGES = "perceive-graph", "torch", "triton", "numba", "numpy"
_DTYPES = "float32", "bfloat16", "float16"
_CALLS = {
    "plain": {},
    "softcap, sinks": {"softcap": True, "sinks": True},
    "bias, dropout": {"bias": True, "bias_gradient": True, "dropout": True},
}
_HEADS, _HEAD_SIZE, _ROUNDS = 8, 64, 3


class Diagnosis:
    def __init__(self, device: str | None, dtype: str | None, skipped: list[str]) -> None:
        try:
            chosen = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
            self.device = torch.zeros(1, device=chosen).device
            torch.zeros(1, device=self.device).item()
        except Exception as error:
            raise BindError(f"the device '{device}' cannot be used: {_brief(error)}") from error
        dtype = dtype or ("float32" if self.device.type == "cpu" else "bfloat16")
        if dtype not in _DTYPES:
            raise BindError(unknown("dtype", dtype, _DTYPES))
        self.dtype: torch.dtype = getattr(torch, dtype)
        installed = names_in(ATTENTION_PATHS)
        for name in skipped:
            if name not in installed:
                raise BindError(unknown("attention path", name, installed))
        self.paths = [name for name in installed if name not in skipped]
        self.has_faults = False

    def report(self, length: int) -> Iterator[str]:
        """Lines of Markdown, each as soon as it is known, since a faulty kernel may crash."""
        yield ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)
        yield f"Python {platform.python_version()} on {platform.platform()}"
        yield f"{self.device}: {_describe(self.device)}; {self.dtype}"
        yield from _header("path", "call", "output and gradients against float32")
        for path in self.paths:
            for call, features in _CALLS.items():
                yield _row(path, call, self._check(path, features))
        title = f"2 x {length:,}, {_HEADS} heads of {_HEAD_SIZE}"
        yield from _header(title, "auto", "ours", "SDPA, dense mask", "compiled FlexAttention")
        for name, batch in _batches(length):
            for training in False, True:
                work = f"{name}, {'with backward' if training else 'forward'}"
                yield _row(work, *self._race(batch.to(self.device), training))

    def _check(self, path: str, features: dict[str, bool]) -> str:
        found = objection(path, Case(self.device, self.dtype, **features))
        if found is None:
            return "ok"
        self.has_faults |= found.is_fault
        return f"{'FAILED' if found.is_fault else 'refused'}: {found.reason}"

    def _race(self, batch: Batch, training: bool) -> list[str]:
        generator = torch.Generator().manual_seed(0)
        drawn = torch.randn(3, 2, _HEADS, batch.shape[1], _HEAD_SIZE, generator=generator)
        inputs = [each.to(self.device, self.dtype).requires_grad_(training) for each in drawn]
        ours = Attention(batch)
        sdpa = partial(scaled_dot_product_attention, attn_mask=lower(batch, "dense"))
        cells = [ours.explain(*inputs).path, _timed(ours, inputs), _timed(sdpa, inputs)]
        if "flex" not in self.paths:
            return [*cells, "skipped"]
        if training and self.device.type == "cpu":
            return [*cells, "has no backward pass here"]
        flex = torch.compile(flex_attention, fullgraph=True, dynamic=False)
        return [*cells, _timed(partial(flex, block_mask=lower(batch, "flex")), inputs)]


def _batches(length: int) -> Iterator[tuple[str, Batch]]:
    """The second item is a quarter shorter than the first."""
    valid = torch.arange(length) < torch.tensor([[length], [length * 3 // 4]])
    prefix, suffix = valid.tensor_split(2, dim=1)
    yield "prefix_lm", load("prefix_lm").bind(prefix=prefix, suffix=suffix)
    yield "sliding_window", load("sliding_window", window=length // 8).bind(text=valid)


def _timed(attend: Callable[..., Tensor], inputs: list[Tensor]) -> str:
    """The best of a few rounds, after one that compiles and plans."""
    seconds = []
    try:
        for _ in range(1 + _ROUNDS):
            start = time.perf_counter()
            out = attend(*inputs)
            if out.requires_grad:
                out = torch.autograd.grad(out, inputs, out.detach())[0]
            out[0, 0, 0, 0].item()  # waits for the device
            seconds.append(time.perf_counter() - start)
    except Exception as error:
        return f"failed: {_brief(error)}"
    return f"{1000 * min(seconds[1:]):.2f} ms"


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        kind = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()}, {kind}, {torch.get_num_threads()} thread(s)"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        return f"{torch.cuda.get_device_name(device)}, capability {major}.{minor}, {runtime}"
    return device.type


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _header(*titles: str) -> list[str]:
    return ["\n", _row(*titles), _row(*("---" for _ in titles))]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cell.splitlines()[0].replace('|', '/') for cell in cells)} |"
