"""`draw`: what each kind of picture shows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from numbers import Integral
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from matplotlib.axes import Axes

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
from perceive_graph.pictures.colours import rule_colours
from perceive_graph.pictures.flow import Arrow, FlowDiagram, flow_diagram
from perceive_graph.pictures.flow_panel import ALARM, Pen
from perceive_graph.pictures.page import Page, Panel, render
from perceive_graph.pictures.sample import as_words, input_names, samples
from perceive_graph.pictures.variants import Variants, by_name, chosen_kinds

if TYPE_CHECKING:
    from perceive_graph.compiler.binding.batch import Batch

_CHAIN, _SAMPLED, _OTHER, _VISIBLE = "the chain", "sampled from", "other edges", "visible"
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
    _VISIBLE: Pen("#2B2D42"),
}
_MARKED_HOPS = 24


class _View(NamedTuple):
    """A spec with its example, and the kinds of mask to show."""

    spec: Spec
    document: Document
    chosen: MaskKind


def draw(
    subject: "Variants | Batch",
    *inputs: str,
    layer: str | None = None,
    head: str | None = None,
    blocks: int | None = None,
    witness: str | None = None,
    against: Spec | None = None,
    item: int = 0,
    ax: Axes | Sequence[Axes] | None = None,
    colours: Mapping[str, str] | None = None,
    **lengths: int | str,
) -> Picture:
    """A spec's flow graph beside the mask of an example, or the mask of one item of a batch.

    Args:
        subject: A spec or a batch. A list of specs, or a dict by title, makes one figure.
        inputs: `lengths` as words, such as "prompt=900". Repeat a segment for its next span.
        layer: The one kind of layer to show.
        head: The one kind of head to show.
        blocks: A block size at which to add the block lists.
        witness: The name of a refuted check, whose chain is shown.
        against: An older spec. The picture shows what has changed since.
        item: Which item of a batch to show.
        ax: Matplotlib axes to draw into: one for the whole picture, or one for each spec.
        colours: Colours for rules, by their text, such as the `colours` of another picture.
        lengths: The example's lengths, tags and attrs, as in prompt=900 and visual="4:800".

    >>> picture = pg.draw(pg.load("causal"), text=8)
    >>> "<svg" in picture.svg()
    True
    """
    if blocks is not None and (not isinstance(blocks, Integral) or blocks < 1):
        raise BindError(f"blocks takes a block size of at least 1, not {blocks!r}")
    words = as_words(inputs, lengths)
    if isinstance(subject, Spec | Sequence | Mapping):
        specs = by_name(subject)
        if head is not None and all(_is_input(spec, head) for spec in specs.values()):
            words, head = [*words, f"head={head}"], None
        pages = _spec_pages(specs, words, MaskKind(layer, head), blocks, witness, against)
        definitions = [spec.definition for spec in specs.values()]
    elif words or witness or against:
        raise BindError("a batch has its own sequence; inputs, witness and against need a spec")
    else:
        pages = [_batch_page(subject, item, MaskKind(layer, head), blocks)]
        definitions = [subject.instance.definition]
    by_rule = rule_colours(definitions, colours or {})
    pens = {rule: Pen(colour) for rule, colour in by_rule.items()} | _PENS
    figures = [render(own, pens, axes) for own, axes in _placed(pages, ax)]
    return Picture(figures[0], by_rule)


def _placed(pages: list[Page], ax: object) -> list[tuple[list[Page], Axes | None]]:
    """Which pages go into which axes."""
    if ax is None or isinstance(ax, Axes):
        return [(pages, ax)]
    axes = np.ravel(np.array(ax, object)).tolist()
    if len(axes) != len(pages) or not all(isinstance(each, Axes) for each in axes):
        raise BindError(f"ax takes matplotlib's Axes: one, or one for each of {len(pages)} spec(s)")
    return [([page], own) for page, own in zip(pages, axes, strict=True)]


def _spec_pages(
    specs: Mapping[str, Spec],
    inputs: Sequence[str],
    chosen: MaskKind,
    blocks: int | None,
    witness: str | None,
    against: Spec | None,
) -> list[Page]:
    if len([option for option in (blocks, witness, against) if option is not None]) > 1:
        raise BindError("one picture shows blocks, a witness or a diff; choose one of them")
    if witness is not None:
        if inputs or any(chosen):
            raise BindError("a witness has its own sequence and uses every mask; leave those out")
        return [_witness_page(title, spec, witness) for title, spec in specs.items()]
    shown = list(specs.values())
    if against is not None:
        require_spec(against, "against")
        shown.append(against)
    kinds = chosen_kinds(shown, chosen)
    documents = samples([spec.instance for spec in shown], inputs, blocks)
    views = list(map(_View, shown, documents, kinds))
    pages = []
    for title, view in zip(specs, views, strict=False):  # `against` is the last, with no page
        if against is not None:
            pages.append(_diff_page(f"{against.name} → {title}", views[-1], view))
        else:
            page = _page(title, _scene(view.document), view.chosen, blocks)
            pages.append(replace(page, graph=flow_diagram(view.spec.instance, view.chosen)))
    return pages


def _is_input(spec: Spec, head: str) -> bool:
    """Whether `head=` gives a length or a field, in a spec that has one of that name."""
    return "head" in input_names(spec.instance) and head not in spec.definition.head_kinds


def _scene(document: Document) -> Scene:
    return Scene(document.instance, document.tokens)


def _page(title: str, scene: Scene, chosen: MaskKind, blocks: int | None) -> Page:
    panels = []
    for kind in scene.instance.definition.kinds_like(chosen):
        panels.append(Panel(scene.axes, scene.by_rule(kind), _captions(scene, kind)))
        if blocks:
            cells, edges, counts = scene.blocks(kind, blocks)
            tally = ", ".join(f"{n:,} {name.split()[0]}" for name, n in counts.items())
            captions = [f"blocks of {blocks:,}, to scale", tally]
            panels.append(Panel(scene.axes_at(to_scale=True), cells, captions, edges))
    return Page(title, describe_params(scene.instance.params), panels)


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
    if not hasattr(batch, "tokens"):  # naming the class would import torch
        raise BindError(f"draw takes a Spec or a Batch, not {type(batch).__name__}")
    size = batch.shape[0]
    if not isinstance(item, Integral) or not 0 <= item < size:
        raise BindError(f"the batch has {size} item(s), so there is no item {item!r}")

    def own(columns: Array | None) -> Array | None:
        if columns is None:
            return None
        row = columns[item if len(columns) > 1 else 0]
        return np.unique(row[row >= 0])

    rectangle = own(batch.query_columns), own(batch.key_columns)
    scene = Scene(batch.instance, batch.tokens, item, *rectangle)
    narrowed = batch.layer(chosen.layer).head(chosen.head)
    kind = MaskKind(narrowed.layer_kind, narrowed.head_kind)
    page = _page(batch.instance.definition.name, scene, kind, blocks)
    page.subtitle = "; ".join(filter(None, [f"item {item} of {size:,}", page.subtitle]))
    return page


def _witness_page(title: str, spec: Spec, name: str) -> Page:
    report = spec.check(warnings=False)
    if name not in report:
        raise SpecError(f"{title}: {unknown('check', name, report)}")
    if (witness := report[name].witness) is None:
        raise SpecError(f"{title}: '{name}' is {report[name].verdict}, so it has no witness")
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
        f"{title}: {name} is refuted",
        report[name].check.text,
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


def _diff_page(title: str, older: _View, newer: _View) -> Page:
    (old, before, old_chosen), (new, after, chosen) = older, newer
    old_kinds, new_kinds = old.definition.kinds_like(old_chosen), new.definition.kinds_like(chosen)
    was, now = _scene(before), _scene(after)
    panels = []
    if _are_alike(before, after) and (len(old_kinds) == 1 or old_kinds == new_kinds):
        for kind, old_kind in zip(new_kinds, cycle(old_kinds)):
            panels.append(Panel(now.axes, now.against(was, kind, old_kind), _captions(now, kind)))
    else:
        # No cell of one mask is a cell of the other, so they stand side by side.
        for word, scene, kinds in ("old, ", was, old_kinds), ("new, ", now, new_kinds):
            for kind in kinds:
                cells = {_VISIBLE: scene.visible(kind)}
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
    return Page(title, describe_params(new.params), panels, graph, notes=notes)


def _are_alike(one: Document, other: Document) -> bool:
    """Made-up tags and attrs follow each spec's own facts, so they may differ on equal spans."""
    shared = one.fields.keys() & other.fields.keys()
    return one.spans == other.spans and all(one.fields[n] == other.fields[n] for n in shared)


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
    files = {rule.place.file for spec in specs for rule in spec.definition.rules}
    for file in sorted(files, key=len, reverse=True):
        text = text.replace(f" at {file}:", f" at {PurePath(file).name}:")
    return text
