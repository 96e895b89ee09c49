"""Hooks on a model that disturb some rows, hold others still, and record what moves."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.probing.trials import Trial


class Stage(NamedTuple):
    """The states of the tokens at one point in a forward pass."""

    layer: str
    where: str  # such as "in layers.3"
    rows: Tensor  # [B, L, ...] with no trial, and otherwise the trial's sources
    depth: int  # how many layers they have been through


class ProbeHooks:
    """Runs the model with hooks that are there only for the length of each pass."""

    def __init__(
        self,
        model: nn.Module,
        call: Callable[[], Any],
        shape: tuple[int, int],
        layers: Iterable[nn.Module] | None,
    ) -> None:
        self.model, self.call, self.shape = model, call, shape
        self.names = {module: name or "the model" for name, module in model.named_modules()}
        self.layers = self._find_layers() if layers is None else list(layers)
        if not all(layer in self.names for layer in self.layers):
            raise BindError("'layers' must list modules of the model")
        self._usual: list[Tensor] = []  # each tensor that a hook meets in an undisturbed pass
        self._trial: Trial | None = None
        self.baseline = self.run(None)
        if len(self.baseline) < 2:
            raise BindError(
                f"no layer of {type(model).__name__} took and returned states of shape "
                f"[{shape[0]}, {shape[1]}, ...]; pass layers= with the modules that mix tokens"
            )

    def run(self, trial: Trial | None, amount: Tensor | float = 1.0) -> list[Stage]:
        """One forward pass, in which the trial's targets move by `amount` times their size."""
        self._trial, self._amount, self._met = trial, amount, 0
        self._noise = torch.Generator().manual_seed(0)
        self._stages: list[Stage] = []
        self._depth = 0
        with ExitStack() as undo, torch.set_grad_enabled(isinstance(amount, Tensor)):
            hook = self.model.register_forward_pre_hook(self._enter_model, with_kwargs=True)
            undo.enter_context(hook)
            for module in self.names:
                if isinstance(module, nn.Embedding):
                    undo.enter_context(module.register_forward_hook(self._leave_embedding))
            for layer in self.layers:
                undo.enter_context(layer.register_forward_pre_hook(self._enter, with_kwargs=True))
                undo.enter_context(layer.register_forward_hook(self._leave))
            self._record("the output", "after the last layer", self.call())
        return self._stages

    def _enter_model(self, model: nn.Module, args: Any, keywords: Any) -> Any:
        return _mapped(args, keywords, partial(self._altered, disturb=True, hold=False))

    def _leave_embedding(self, module: nn.Module, arguments: Any, output: Tensor) -> Any:
        return self._altered(output, disturb=True, hold=False)

    def _enter(self, layer: nn.Module, args: Any, keywords: Any) -> Any:
        """Targets are disturbed at every layer, since the one that leaks may be any of them."""
        self._record(self.names[layer], f"before {self.names[layer]}", (args, keywords))
        states = self._states((args, keywords))
        return _mapped(args, keywords, lambda each: self._altered(each, each is states, hold=True))

    def _leave(self, layer: nn.Module, arguments: Any, output: Any) -> Any:
        name = self.names[layer]
        self._depth += 1
        self._record(name, f"in {name} ({type(layer).__name__})", output)
        return _mapped(output, {}, partial(self._altered, disturb=False, hold=True))[0]

    def _record(self, layer: str, where: str, value: Any) -> None:
        if (states := self._states(value)) is not None:
            rows, trial = self._by_item(states), self._trial
            rows = rows.clone() if trial is None else rows[trial.item, trial.sources]
            self._stages.append(Stage(layer, where, rows, self._depth))

    def _altered(self, tensor: Tensor, disturb: bool, hold: bool) -> Tensor:
        if not self._is_per_token(tensor):
            return tensor
        number, trial = self._met, self._trial
        self._met += 1
        # Every pass works on copies, so that all of them take the same kernels.
        copy = tensor.clone()
        if number == len(self._usual) and trial is None:
            self._usual.append(self._by_item(tensor).clone())
        elif number >= len(self._usual) or self._usual[number].shape != self._by_item(copy).shape:
            raise BindError(
                "the model's layers ran differently in two calls, so rows cannot be held"
            )
        if trial is not None:
            rows, usual = self._by_item(copy)[trial.item], self._usual[number][trial.item]
            if hold:
                rows[trial.cut] = usual[trial.cut]
            if disturb:
                rows[trial.targets] = self._disturbed(usual, trial.targets)
        return copy

    def _disturbed(self, usual: Tensor, targets: Array) -> Tensor:
        rows = usual[targets]
        size = rows.float().flatten(1).square().mean(dim=1, keepdim=True).sqrt()
        size = size.where(size.isfinite() & (size > 0), 1)
        noise = torch.randn(len(usual), rows[0].numel(), generator=self._noise)[targets]
        return rows + (noise.to(size) * size * self._amount).view(rows.shape).to(rows.dtype)

    def _is_per_token(self, tensor: Tensor) -> bool:
        fits = tensor.ndim >= 3 and tensor.shape[:2] in (self.shape, self.shape[::-1])
        return fits and tensor.is_floating_point()

    def _by_item(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.shape[:2] == self.shape else tensor.transpose(0, 1)

    def _states(self, value: Any) -> Tensor | None:
        """The first tensor with a row per token."""
        if isinstance(value, Tensor):
            return value if self._is_per_token(value) else None
        if not isinstance(value, Mapping | tuple | list):
            return None
        parts = value.values() if isinstance(value, Mapping) else value
        return next((states for states in map(self._states, parts) if states is not None), None)

    def _find_layers(self) -> list[nn.Module]:
        """The members of module lists that take and return states, and hold no list of layers."""
        listed = _members(self.names, nn.ModuleList | nn.ModuleDict)
        ran: dict[nn.Module, None] = {}

        def note(module: nn.Module, args: Any, keywords: Any, output: Any) -> None:
            if all(self._states(each) is not None for each in ((args, keywords), output)):
                ran[module] = None

        with ExitStack() as undo, torch.no_grad():
            for module in listed | _members(self.names, nn.Sequential):
                undo.enter_context(module.register_forward_hook(note, with_kwargs=True))
            self.call()
        stacked = listed & ran.keys()
        layers = [module for module in ran if not stacked & _inside([module])]
        inner = _inside(layers)
        return [layer for layer in layers if layer not in inner]


def _members(modules: Iterable[nn.Module], kind: Any) -> set[nn.Module]:
    return {child for module in modules if isinstance(module, kind) for child in module.children()}


def _inside(modules: Sequence[nn.Module]) -> set[nn.Module]:
    return {inner for module in modules for inner in module.modules() if inner is not module}


def _mapped(value: Any, keywords: Mapping[str, Any], change: Callable[[Tensor], Tensor]) -> Any:
    """Tensors that were one stay one, since self-attention is often told apart by that."""
    changed: dict[int, Tensor] = {}

    def walk(part: Any) -> Any:
        if isinstance(part, Tensor):
            if id(part) not in changed:
                changed[id(part)] = change(part)
            return changed[id(part)]
        return tuple(map(walk, part)) if type(part) is tuple else part

    # Other containers are left alone: they may be state that the model's layers share.
    return walk(value), {name: walk(each) for name, each in keywords.items()}
