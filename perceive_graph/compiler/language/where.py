"""The `where` of a rule or check, which compares the query with the key."""

from dataclasses import replace

from perceive_graph.compiler.ir.definition import Selection
from perceive_graph.compiler.ir.expr import Expr, make, number
from perceive_graph.compiler.language.expressions import within_limits
from perceive_graph.compiler.language.parser import Syntax, place_of
from perceive_graph.compiler.language.rearranging import Inseparable, reads_both, separated
from perceive_graph.compiler.language.selectors import Selectors
from perceive_graph.compiler.language.yaml_text import Text
from perceive_graph.compiler.support.errors import SpecError

_INSEPARABLE = (
    "this does not rearrange into the query on one side of a comparison and the key on the other, "
    "as in key.pos > query.pos - window"
)


def read_where(
    selectors: Selectors, text: Text, where: Syntax | None, queries: Selection, keys: Selection
) -> Expr:
    fields = {"query": selectors.fields(queries, "query"), "key": selectors.fields(keys, "key")}
    scope = replace(selectors.scope, fields=fields)
    tests = []
    for relation in where.children if where else []:
        nodes, ops = relation.children[::2], relation.children[1::2]
        sides = [number(scope.resolve(text, node)) for node in nodes]
        for at, op in enumerate(ops):
            try:
                tests.append(within_limits(separated(str(op), sides[at], sides[at + 1]), text))
            except Inseparable:
                culprit = nodes[at] if reads_both(sides[at]) else nodes[at + 1]
                raise SpecError(_INSEPARABLE, place_of(text, culprit)) from None
    return make("all", *tests)
