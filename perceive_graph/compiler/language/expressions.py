"""From the syntax of an expression to an `Expr`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Self

from lark import Token

from perceive_graph.compiler.ir.definition import INDEX_FIELDS, index_field
from perceive_graph.compiler.ir.expr import Expr, Op, Var, condition, is_condition, make, number
from perceive_graph.compiler.language.parser import Syntax, parse, place_of
from perceive_graph.compiler.language.yaml_text import Text
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import Place, SpecError, unknown

_MISPLACED = {
    "i": "'i' has a meaning only in rules, checks and a selector's brackets",
    "last": "'last' has a meaning only inside a selector's brackets, as in look[last]",
    "any": "'any' is only a repeat count; for any length, leave 'length' out",
    "pos": "write query.pos or key.pos in a 'where', or token.pos in 'positions'",
    "offset": "write query.offset or key.offset in a 'where', or token.offset in 'positions'",
}


@dataclass(frozen=True)
class Scope:
    """The names that an expression may use. It notes each divisor, to be proved nonzero."""

    names: Mapping[str, Expr] = field(default_factory=dict)
    fields: Mapping[str, Mapping[str, Expr]] = field(default_factory=dict)
    own_fields: Mapping[str, Expr] = field(default_factory=dict)  # those that may stand bare
    divisors: list[tuple[Expr, Place]] = field(default_factory=list)

    def with_names(self, names: Mapping[str, Expr]) -> Self:
        return replace(self, names={**self.names, **names})

    def integer(self, value: Text | int) -> Expr:
        """A YAML value that holds an integer or an expression."""
        if isinstance(value, int):
            return value
        return number(self.resolve(value, parse(value, "expression")))

    def resolve(self, text: Text, tree: Syntax) -> Expr:
        return within_limits(self._resolve(text, tree), text)

    def _resolve(self, text: Text, tree: Syntax) -> Expr:
        def numeric(node: Syntax) -> Expr:
            return number(self.resolve(text, node))

        match tree.data, tree.children:
            case "integer", [digits]:
                if len(digits) > 20 or int(digits) > limits.INTEGER:
                    message = f"integers may be at most {limits.INTEGER:,}"
                    raise SpecError(message, place_of(text, digits))
                return int(digits)
            case "name", [name]:
                return self._name(text, name)
            case "field", [owner, name]:
                return self._field(text, owner, name)
            case "subscript", [*owner, name, digits]:
                return self._index(text, tree, owner[0], name, digits)
            case "call", [name, *arguments]:
                _require_function(text, name, len(arguments))
                values = [numeric(argument) for argument in arguments]
                if name == "abs":
                    return make("max", values[0], make("-", 0, values[0]))
                return reduce(lambda a, b: within_limits(make(str(name), a, b), text), values)
            case "sign", [sign, operand]:
                return make(str(sign), 0, numeric(operand))
            case "arithmetic", [left, op, right]:
                operand = numeric(right)
                if op in ("//", "%") and not isinstance(operand, int):
                    self.divisors.append((operand, place_of(text, right)))
                elif op in ("//", "%") and operand == 0:
                    raise SpecError("this divisor is 0", place_of(text, right))
                return make(str(op), numeric(left), operand)
            case "comparison", parts:
                sides = [numeric(side) for side in parts[::2]]
                links = zip(parts[1::2], sides, sides[1:], strict=False)
                return make("all", *(make(str(op), a, b) for op, a, b in links))
            case "negated", [operand]:
                return make("not", condition(self.resolve(text, operand)))
        first, second = (self.resolve(text, operand) for operand in tree.children)
        if is_condition(first) and is_condition(second):
            return make("all" if tree.data == "both" else "any", first, second)
        # As in Python, `a and b` and `a or b` give one of their operands.
        yes, no = (second, first) if tree.data == "both" else (first, second)
        return make("if", condition(first), number(yes), number(no))

    def _name(self, text: Text, name: Token) -> Expr:
        if name in ("true", "false"):
            return str(name) == "true"
        if name in self.own_fields:
            if name in self.names:
                message = f"'{name}' is both a param and a field; for the field write token.{name}"
                raise SpecError(message, place_of(text, name))
            return self.own_fields[name]
        if name not in self.names:
            raise SpecError(_MISPLACED.get(name) or self._unknown(name), place_of(text, name))
        return self.names[name]

    def _unknown(self, name: str) -> str:
        if self.own_fields:
            message = unknown("param or field", name, [*self.names, *self.own_fields])
            return f"{message} (a tag or attr must be declared by every segment of the selector)"
        if "i" in self.names:  # as wherever an index name may stand
            message = unknown("param or index name", name, self.names)
            return f"{message} (an index name must stand alone as an index on the left side)"
        return unknown("param", name, self.names)

    def _field(self, text: Text, owner: Token, name: Token) -> Expr:
        if not self.fields:
            message = f"'{owner}.{name}' has no meaning here; compare tokens in a 'where'"
            raise SpecError(message, place_of(text, owner))
        if owner not in self.fields:
            raise SpecError(unknown("name", owner, self.fields), place_of(text, owner))
        if name not in self.fields[owner]:
            message = unknown("field", name, self.fields[owner])
            if owner in ("query", "key"):
                message += f" (a tag or attr must be declared by every segment on the {owner} side)"
            raise SpecError(message, place_of(text, name))
        return self.fields[owner][name]

    def _index(
        self, text: Text, tree: Syntax, owner: Token | None, name: Token, digits: str
    ) -> Expr:
        """An index of a given depth, such as `key.index[1]`."""
        if name != "index":
            raise SpecError("only 'index' takes brackets here", place_of(text, tree))
        if owner:
            self._field(text, owner, name)
        known = self.fields[owner] if owner else self.own_fields
        depths = [str(depth) for depth, each in enumerate(INDEX_FIELDS) if each in known]
        if not depths:
            raise SpecError(f"write key.index[{digits}] in a 'where'", place_of(text, tree))
        if digits not in depths:
            message = f"there is no index[{digits}] here; the innermost is index[{depths[-1]}]"
            raise SpecError(message, place_of(text, tree))
        return known[index_field(int(digits))]


def _require_function(text: Text, name: Token, arguments: int) -> None:
    if name not in ("abs", "min", "max"):
        raise SpecError(unknown("function", name, ["abs", "min", "max"]), place_of(text, name))
    if (arguments == 1) != (name == "abs"):
        expected = "one value" if name == "abs" else "two or more values"
        raise SpecError(f"{name} takes {expected}", place_of(text, name))


def named_variables(flags: Mapping[str, bool], scope: str = "param") -> dict[str, Expr]:
    """Variables by name, with those marked as flags in the form of conditions."""
    return {
        name: condition(Var(scope, name)) if is_flag else Var(scope, name)
        for name, is_flag in flags.items()
    }


def within_limits(expr: Expr, text: Text) -> Expr:
    if isinstance(expr, int) and abs(expr) > limits.INTEGER:
        raise SpecError(f"integers may be at most {limits.INTEGER:,}", text.place)
    if isinstance(expr, Op) and (
        expr.size > limits.EXPRESSION_SIZE or expr.depth > limits.EXPRESSION_DEPTH
    ):
        message = (
            f"with groups expanded, text may hold at most {limits.EXPRESSION_SIZE:,} operations "
            f"and nest at most {limits.EXPRESSION_DEPTH} deep"
        )
        raise SpecError(message, text.place)
    return expr
