"""What a position formula does with the start of its span."""

from perceive_graph.compiler.ir.expr import Expr, Op, Var, make, variables

START = Var("span", "start")


def less_start(formula: Expr) -> Expr:
    """The formula less one `span.start` that it adds, if it adds one."""
    if formula == START:
        return 0
    if not isinstance(formula, Op) or formula.op not in ("+", "-"):
        return formula
    left, right = formula.args
    if formula.op == "+" and START in (left, right):
        return right if left == START else left
    if formula.op == "+" and START not in variables(left):
        return make("+", left, less_start(right))
    return make(formula.op, less_start(left), right)
