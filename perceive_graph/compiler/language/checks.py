"""From the text of a check to a `Check`."""

from collections.abc import Container
from typing import Literal

from perceive_graph.compiler.ir.definition import LATER, Check, as_side
from perceive_graph.compiler.ir.expr import Var, condition, make, number
from perceive_graph.compiler.language.index_names import IndexNames
from perceive_graph.compiler.language.parser import parse, place_of
from perceive_graph.compiler.language.selectors import Selectors
from perceive_graph.compiler.language.where import read_where
from perceive_graph.compiler.language.yaml_text import Text
from perceive_graph.compiler.support.errors import SpecError

_CLAIMS: dict[str, Literal["never sees", "never reaches", "reaches"]] = {
    "never_sees": "never sees",
    "never_reaches": "never reaches",
    "reaches": "reaches",
    "reaches_every": "reaches",
}


def read_check(selectors: Selectors, kinds: Container[str], name: str, text: Text) -> Check:
    """`kinds` are those of layers and of heads."""
    tree = parse(text, "check")
    *parts, where, guard = tree.children
    for node in tree.find_data("name"):
        if node.children[0] in kinds:
            message = "a check speaks of all layers and heads, so only a rule can test their kind"
            raise SpecError(message, place_of(text, node))
    later = via = within = None
    if tree.data == "never_sees":
        left, later, right = parts
    elif tree.data == "never_reaches":
        left, later, right, via, within = parts
    else:
        left, right, within = parts
    names = IndexNames(text, tree, selectors.scope.names, kinds)
    selectors = selectors.with_names({each: Var("check", each) for each in ("i", *names.depths)})
    sources = as_side(selectors.resolve(text, left), "query")
    targets = selectors.resolve(text, right)
    order = LATER if later else True
    return Check(
        name,
        " ".join(text.split()),
        text.place,
        _CLAIMS[tree.data],
        sources,
        targets,
        via=selectors.resolve(text, via) if via else None,
        where=make("all", order, read_where(selectors, text, where, sources, targets)),
        condition=condition(selectors.scope.resolve(text, guard)) if guard else True,
        within=number(selectors.scope.resolve(text, within)) if within else None,
        sampling=tree.data == "never_reaches" and not within,
        every=tree.data == "reaches_every",
    )
