"""`draw`: what each kind of picture shows."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from numbers import Integral
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from perceive_graph.compiler.checks.verdicts import Hop, describe_params
from perceive_graph.compiler.diff import Edge, diff
from perceive_graph.compiler.ir.definition import MaskKind
from perceive_graph.compiler.ir.instance import instantiate
from perceive_graph.compiler.proof.document import Document, contains
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arguments import require_spec
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError, SpecError, unknown
from perceive_graph.pictures.canvas import FAINT, Picture
from perceive_graph.pictures.cells import FULL, GAINED, ITSELF, LOST, PARTIAL, SAME, Scene
from perceive_graph.pictures.flow import Arrow, FlowDiagram, flow_diagram
from perceive_graph.pictures.flow_panel import ALARM, Pen
from perceive_graph.pictures.page import Page, Panel
from perceive_graph.pictures.sample import sample

if TYPE_CHECKING:
    from perceive_graph.compiler.binding.batch import Batch

# Paul Tol's colours, which were chosen with colour-blind readers in mind.
_COLOURS = [
    *("#4477AA", "#DDAA33", "#228833", "#CC6677", "#66CCEE", "#AA3377"),
    *("#EE7733", "#332288", "#44AA99", "#999933", "#882255", "#BBCCEE"),
]
_CHAIN, _SAMPLED, _OTHER = "the chain", "sampled from", "other edges"
_PENS = {
    ITSELF: Pen("#AFB6BE"),
    FULL: Pen("#2B2D42"),
    PARTIAL: Pen("#B39DDB"),
    GAINED: Pen("#0077BB", 1.5, on_top=True),
    LOST: Pen("#EE7733", 1.5, on_top=True),
    SAME: Pen(FAINT),
    _CHAIN: Pen(ALARM, 1.7, on_top=True),
    _SAMPLED: Pen(ALARM, 1.7, dashed=True, on_top=True),
    _OTHER: Pen(FAINT),
}
_MARKED_HOPS = 24


def draw(
    subject: "Spec | Batch",
    *inputs: str,
    layer: str | None = None,
    head: str | None = None,
    blocks: int | None = None,
    witness: str | None = None,
    against: Spec | None = None,
    item: int = 0,
    **lengths: int | str,
) -> Picture:
    """A spec's flow graph beside the mask of an example, or the mask of one item of a batch.

    Args:
        subject: A spec or a batch.
        inputs: `lengths` as words, such as "prompt=900". Repeat a segment for its next span.
        layer: The one kind of layer to show.
        head: The one kind of head to show.
        blocks: A block size at which to add the block lists.
        witness: The name of a refuted check, whose chain is shown.
        against: An older spec. The picture shows what has changed since.
        item: Which item of a batch to show.
        lengths: The example's lengths, tags and attrs, as in prompt=900 and visual="4:800".

    >>> picture = pg.draw(pg.load("causal"), text=8)
    >>> "<svg" in picture.svg()
    True
    """
    if head is not None and isinstance(subject, Spec) and _is_input(subject, head):
        inputs += (f"head={head}",)
        head = None
    inputs += tuple(f"{name}={value}" for name, value in lengths.items())
    if blocks is not None and (not isinstance(blocks, Integral) or blocks < 1):
        raise BindError(f"blocks takes a block size of at least 1, not {blocks!r}")
    chosen = MaskKind(layer, head)
    if not isinstance(subject, Spec):
        if inputs or witness or against:
            raise BindError("a batch has its own sequence; inputs, witness and against need a spec")
        return _batch_page(subject, item, chosen, blocks).render()
    subject.definition.require_layer(layer)
    subject.definition.require_head(head)
    if len([option for option in (blocks, witness, against) if option is not None]) > 1:
        raise BindError("one picture shows blocks, a witness or a diff; choose one of them")
    if witness is not None:
        if inputs or layer or head:
            raise BindError("a witness has its own sequence and uses every mask; leave those out")
        return _witness_page(subject, witness).render()
    if against is not None:
        require_spec(against, "against")
        return _diff_page(against, subject, inputs, chosen).render()
    scene = _scene(sample(subject.instance, inputs, blocks))
    page = _page(scene, chosen, blocks)
    page.graph = flow_diagram(subject.instance, chosen)
    return page.render()


def _is_input(spec: Spec, head: str) -> bool:
    """Whether `head=` gives a length or a field, in a spec that has one of that name."""
    return "head" in _input_names(spec) and head not in spec.definition.head_kinds


def _input_names(spec: Spec) -> set[str]:
    return {*spec.segments, *spec.definition.tags, *spec.definition.attrs}


def _scene(document: Document) -> Scene:
    return Scene(document.instance, document.tokens)


def _page(scene: Scene, chosen: MaskKind, blocks: int | None = None) -> Page:
    definition = scene.instance.definition
    texts = dict.fromkeys(rule.text for rule in definition.rules)
    pens = {text: Pen(colour) for text, colour in zip(texts, cycle(_COLOURS))}
    panels = []
    for kind in definition.kinds_like(chosen):
        panels.append(Panel(scene.axes, scene.by_rule(kind), _captions(scene, kind)))
        if blocks:
            cells, edges, counts = scene.blocks(kind, blocks)
            tally = ", ".join(f"{n:,} {name.split()[0]}" for name, n in counts.items())
            captions = [f"blocks of {blocks:,}, to scale", tally]
            panels.append(Panel(scene.axes_at(to_scale=True), cells, captions, edges))
    return Page(definition.name, describe_params(scene.instance.params), pens | _PENS, panels)


def _captions(scene: Scene, kind: MaskKind, prefix: str = "") -> list[str]:
    rows, keys = scene.axes
    size = f"{rows.length:,} x {keys.length:,}"
    caveats = []
    if not (rows.to_scale and keys.to_scale):
        caveats.append("spans are not to scale")
    if not (rows.is_exact and keys.is_exact):
        caveats.append("a cell holds many tokens")
    label = f"{kind}: " if any(kind) else ""
    return [f"{prefix}{label}rows see columns, {size}", "; ".join(caveats)]


def _batch_page(batch: "Batch", item: int, chosen: MaskKind, blocks: int | None) -> Page:
    if not hasattr(batch, "tokens"):
        raise BindError(f"draw takes a Spec or a Batch, not {type(batch).__name__}")
    size = batch.shape[0]
    if not 0 <= item < size:
        raise BindError(f"the batch has {size} item(s), so there is no item {item}")

    def own(columns: Array | None) -> Array | None:
        if columns is None:
            return None
        row = columns[item if len(columns) > 1 else 0]
        return np.unique(row[row >= 0])

    rectangle = own(batch.query_columns), own(batch.key_columns)
    scene = Scene(batch.instance, batch.tokens, item, *rectangle)
    narrowed = batch.layer(chosen.layer).head(chosen.head)
    page = _page(scene, MaskKind(narrowed.layer_kind, narrowed.head_kind), blocks)
    page.subtitle = "; ".join(filter(None, [f"item {item} of {size:,}", page.subtitle]))
    return page


def _witness_page(spec: Spec, name: str) -> Page:
    report = spec.check(warnings=False)
    if name not in report:
        raise SpecError(unknown("check", name, report))
    if (witness := report[name].witness) is None:
        raise SpecError(f"'{name}' is {report[name].verdict}, so it has no witness")
    instance = instantiate(spec.definition, witness.params)
    document = Document(instance, witness.sequence, witness.fields)
    scene = _scene(document)

    ends = [*witness.chain[:2], *witness.chain[-2:], witness.target]
    graph = flow_diagram(instance, MaskKind(), [token.indices for token in ends])

    def arrow(hop: Hop) -> Arrow:
        seen, seer = (graph.node_of(end.segment, end.indices) for end in (hop.key, hop.query))
        return Arrow(seen, seer, _SAMPLED if hop.kind == "sampling" else _CHAIN)

    chain = dict.fromkeys(map(arrow, witness.hops))
    taken = {each.ends for each in chain if each.kind == _CHAIN}
    others = [Arrow(*edge, _OTHER) for edge in graph.edges if edge not in taken]
    return Page(
        f"{spec.name}: {name} is refuted",
        report[name].check.text,
        _PENS,
        [_chain_panel(scene, document, witness.hops, kind) for kind in spec.definition.kinds],
        replace(graph, arrows=[*others, *chain]),
        {graph.node_of(end.segment, end.indices) for end in (*witness.chain, witness.target)},
        _without_folders(str(witness), spec).splitlines(),
    )


def _chain_panel(scene: Scene, document: Document, hops: Sequence[Hop], kind: MaskKind) -> Panel:
    seen = [
        (number, hop.query.pos, hop.key.pos)
        for number, hop in enumerate(hops, 1)
        if contains(document.row(hop.query.pos, *kind), hop.key.pos)
        and (hop.layer is None or document.definition.kind_of_layer(hop.layer) == kind.layer)
    ]
    visible = scene.visible(kind)
    chain = np.zeros_like(visible)
    for _, query, key in seen:
        chain[scene.axes[0].cell_of(query), scene.axes[1].cell_of(key)] = True
    cells = {_CHAIN: chain, _OTHER: visible & ~chain}
    return Panel(scene.axes, cells, _captions(scene, kind), hops=seen[:_MARKED_HOPS])


def _diff_page(old: Spec, new: Spec, inputs: Sequence[str], chosen: MaskKind) -> Page:
    def words(spec: Spec, other: Spec) -> list[str]:
        foreign = _input_names(other) - _input_names(spec)
        return [word for word in inputs if word.partition("=")[0].strip() not in foreign]

    before = sample(old.instance, words(old, new), beside=new.instance)
    after = sample(new.instance, words(new, old), beside=old.instance)
    old_chosen = MaskKind(
        chosen.layer if chosen.layer in old.definition.layer_kinds else None,
        chosen.head if chosen.head in old.definition.head_kinds else None,
    )
    old_kinds, new_kinds = old.definition.kinds_like(old_chosen), new.definition.kinds_like(chosen)
    was, now = _scene(before), _scene(after)
    panels = []
    if before.spans == after.spans and (len(old_kinds) == 1 or old_kinds == new_kinds):
        for kind, old_kind in zip(new_kinds, cycle(old_kinds)):
            panels.append(Panel(now.axes, now.against(was, kind, old_kind), _captions(now, kind)))
    else:
        # No cell of one mask is a cell of the other, so they stand side by side.
        for word, scene, kinds in ("old, ", was, old_kinds), ("new, ", now, new_kinds):
            for kind in kinds:
                cells = {"visible": scene.visible(kind)}
                panels.append(Panel(scene.axes, cells, _captions(scene, kind, word)))

    old_graph = flow_diagram(old.instance, old_chosen)
    new_graph = flow_diagram(new.instance, chosen)
    had, has = set(old_graph.edges), set(new_graph.edges)
    arrows = [Arrow(*ends, SAME if ends in had else GAINED) for ends in new_graph.edges]
    arrows += [Arrow(*ends, LOST) for ends in old_graph.edges if ends not in has]
    difference = diff(old, new)
    for edge in difference.gained:
        arrows = _with_change(arrows, new_graph, edge, GAINED)
    for edge in difference.lost:
        arrows = _with_change(arrows, old_graph, edge, LOST)
    graph = FlowDiagram(new_graph.nodes | old_graph.nodes, arrows, {})
    lines = _without_folders(str(difference), old, new).splitlines()
    notes = [line for line in lines if not line.startswith(" ")]
    pens = _PENS | {"visible": _PENS[FULL]}
    title = f"{old.name} → {new.name}"
    return Page(title, describe_params(new.params), pens, panels, graph, notes=notes)


def _with_change(arrows: list[Arrow], graph: FlowDiagram, edge: Edge, kind: str) -> list[Arrow]:
    """Spans that were joined before can still gain or lose edges between their tokens."""
    seen, seers = (
        {node for (segment, _), node in graph.homes.items() if segment == name}
        for name in (edge.key, edge.query)
    )
    between = [arrow for arrow in arrows if arrow.seen in seen and arrow.seer in seers]
    if not between or any(arrow.kind == kind for arrow in between):
        return arrows
    return arrows + [arrow._replace(kind=kind) for arrow in between if arrow.kind == SAME]


def _without_folders(text: str, *specs: Spec) -> str:
    """Pictures get shared, so they name files without their folders."""
    for file in sorted({r.place.file for s in specs for r in s.definition.rules}, key=len)[::-1]:
        text = text.replace(f" at {file}:", f" at {PurePath(file).name}:")
    return text
