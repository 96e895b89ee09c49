"""`probe`: runs the trials of each claim, and tells leaks from rounding."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.probing.findings import Finding, Findings
from perceive_graph.probing.hooks import ProbeHooks
from perceive_graph.probing.trials import Claim, Trial, TrialPlanner

# A hidden key adds exactly nothing. But routing one token to another expert changes the shapes of
# products, and so how other rows are rounded. Below this size, the gradient decides what it is.
_FAINT = 1e-4
_ROUNDINGS = 8


class _Leak(NamedTuple):
    stage: int
    source: int
    change: float  # relative to the row's largest entry
    is_certain: bool = True


def probe(
    batch: Batch,
    model: nn.Module,
    /,
    *args: Any,
    call: Callable[[], Any] | None = None,
    layers: Iterable[nn.Module] | None = None,
    **keywords: Any,
) -> Findings:
    """Test the `never` checks of the batch's spec on `model(*args, **keywords)`, or on `call()`.

    The model runs in eval mode, and is left as it was.

    Args:
        batch: The bound spec, which says what each token of the model's input is.
        model: The module to put hooks on.
        args: The model's arguments.
        call: Runs the model once, where plain arguments cannot.
        layers: The modules that mix tokens, one attention step each. By default, the members of
            the model's lists of modules.
        keywords: The model's keyword arguments.

    >>> batch, x = pg.load("causal").bind(text=4), torch.randn(1, 4, 8)
    >>> layer = torch.nn.TransformerEncoderLayer(8, 2, batch_first=True)
    >>> model = torch.nn.TransformerEncoder(layer, 2)
    >>> pg.probe(batch, model, x)["no_future"].outcome
    'leaks'
    >>> pg.probe(batch, model, x, mask=~pg.dense(batch)[0, 0]).ok
    True
    """
    if not isinstance(batch, Batch) or not isinstance(model, nn.Module):
        raise BindError("probe takes a batch from bind or bind_tokens, and then an nn.Module")
    batch.require_whole("a probe")
    if call is not None and (args or keywords):
        raise BindError("give either the model's arguments or call=, not both")
    planner = TrialPlanner(batch)
    claims = planner.claims()
    if all(claim.skipped for claim in claims):
        name = batch.instance.definition.name
        raise BindError(f"{name} has no `never` check in force, so there is nothing to probe")
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        hooks = ProbeHooks(model, call or partial(model, *args, **keywords), batch.shape, layers)
        batch.instance.definition.require_depth(hooks.baseline[-1].depth, BindError)
        unusable = _unusable(hooks, batch.valid)
        blind = unusable or _blind(hooks, planner)
        return Findings(tuple(_finding(hooks, planner, each, unusable, blind) for each in claims))


def _unusable(hooks: ProbeHooks, valid: Tensor) -> str | None:
    """Why a change in a row would mean nothing."""
    again = hooks.run(None)
    for stage, repeat in zip(hooks.baseline, again, strict=False):
        rows, repeated = (each.rows[valid.to(stage.rows.device)] for each in (stage, repeat))
        if rows.isnan().any():
            return f"the model gives NaN {stage.where}"
        if not rows.equal(repeated):
            return f"the model gives other results each time, first {stage.where}"
    return None


def _blind(hooks: ProbeHooks, planner: TrialPlanner) -> str | None:
    """Why the lack of a change would mean nothing."""
    control = planner.control()
    if control is None or _first_leak(hooks, control):
        return None
    return (
        f"{planner.name(control.item, control.sources[0])} does not even depend on the tokens that "
        "it may see, so no leak could show; are the model's output projections still zero?"
    )


def _finding(
    hooks: ProbeHooks, planner: TrialPlanner, claim: Claim, unusable: str | None, blind: str | None
) -> Finding:
    found = partial(Finding, claim.name, claim.text)
    if claim.skipped:
        return found("skipped", claim.skipped)
    if claim.gap:
        return found("untested", claim.gap)
    if not claim.trials:
        advice = "give more tokens, other tags or attrs, or other params, such as a smaller window"
        return found("untested", f"this sample has no pair of tokens that it speaks of; {advice}")
    if unusable:
        return found("untested", unusable)
    leaks = [(leak, trial) for trial in claim.trials if (leak := _first_leak(hooks, trial))]
    if not leaks:
        pairs = sum(len(trial.sources) * len(trial.targets) for trial in claim.trials)
        layers = max(min(trial.within, len(hooks.layers)) for trial in claim.trials)
        tested = f"{pairs:,} pair(s) of tokens, through {layers} layer(s)"
        return found("untested", blind) if blind else found("holds", tested)
    leak, trial = min(leaks, key=lambda entry: (not entry[0].is_certain, entry[0].stage))
    stage = hooks.baseline[leak.stage]
    if not leak.is_certain:
        return found(
            "untested",
            f"{planner.name(trial.item, leak.source)} moves by {leak.change:.1e} {stage.where}, "
            "which may be rounding or a leak; probe in float32, with gradients enabled",
        )
    leak, trial = _narrowed(hooks, leak, trial)
    source, target = (planner.name(trial.item, each) for each in (leak.source, trial.targets[0]))
    others = f" and {len(trial.targets) - 1} more together" if len(trial.targets) > 1 else ""
    detail = f"{source} depends on {target}{others}, first {stage.where}, by {leak.change:.1e}"
    return found("leaks", detail, stage.layer)


def _narrowed(hooks: ProbeHooks, leak: _Leak, trial: Trial) -> tuple[_Leak, Trial]:
    """Halve the targets for as long as one half leaks as early."""
    middle = len(trial.targets) // 2
    if middle == 0:
        return leak, trial
    for half in trial.targets[middle:], trial.targets[:middle]:
        own = _first_leak(hooks, smaller := trial._replace(targets=half))
        if own and own.is_certain and own.stage <= leak.stage:
            return _narrowed(hooks, own, smaller)
    return leak, trial


def _first_leak(hooks: ProbeHooks, trial: Trial) -> _Leak | None:
    faint: list[_Leak] = []
    clear = None
    for number, (stage, usual) in enumerate(zip(hooks.run(trial), hooks.baseline, strict=True)):
        if stage.depth > trial.within:
            break
        now, before = stage.rows.flatten(1), usual.rows[trial.item, trial.sources].flatten(1)
        if now.equal(before):
            continue
        change = (now.float() - before.float()).abs().where(now != before, 0).amax(dim=1)
        largest = before.float().nan_to_num(0, 0, 0).abs().amax(dim=1)
        change = (change / largest).where(change != 0, 0)
        leak = _Leak(number, int(trial.sources[int(change.argmax())]), float(change.max()))
        rounding = _ROUNDINGS * torch.finfo(now.dtype).eps
        if leak.change > max(_FAINT, rounding) or math.isnan(leak.change):
            clear = leak
            break
        faint.append(leak._replace(is_certain=rounding <= _FAINT))
    if not faint:
        return clear
    settled = _by_gradient(hooks, trial, faint)
    if clear and not (settled and settled.is_certain):
        return clear
    return settled


def _by_gradient(hooks: ProbeHooks, trial: Trial, faint: list[_Leak]) -> _Leak | None:
    """The first faint change with a gradient behind it. Without one, it is rounding if tiny."""
    amount = torch.zeros((), requires_grad=True)
    try:
        stages = hooks.run(trial, amount)

        def has_gradient(leaks: list[_Leak]) -> bool:
            rows = [stages[leak.stage].rows for leak in leaks]
            random = torch.Generator().manual_seed(0)
            weights = [torch.randn(each.shape, generator=random).to(each) for each in rows]
            return bool(torch.autograd.grad(rows, amount, weights, retain_graph=True)[0] != 0)

        if has_gradient(faint):
            return next(leak for leak in faint if has_gradient([leak]))._replace(is_certain=True)
    except RuntimeError:  # no gradient flows here
        return faint[0]._replace(is_certain=False)
    return next((leak for leak in faint if not leak.is_certain), None)
