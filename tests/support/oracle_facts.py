"""The oracle's reading of facts: whether a document meets them, and random values that do.

Each function takes a `Layout` and the valid tokens of one document.
"""

from collections import Counter
from itertools import combinations, groupby
from typing import NamedTuple

_UNBOUNDED = -2, 6  # where no fact bounds a value, random ones lie between these


class Node(NamedTuple):
    enter: int
    exit: int
    depth: int | None

    def is_above(self, other):
        return self.enter <= other.enter and self.exit >= other.exit


def meets_facts(layout, tokens):
    stated = [
        (token, name, facts, token.fields.get(name, 0))
        for token in tokens
        for name, facts in layout.facts[token.segment].items()
    ]
    for _, _, facts, value in stated:
        if (
            not layout.value(facts.get("min", value))
            <= value
            <= layout.value(facts.get("max", value))
        ):
            return False
    for (token, name, facts, value), (later, its_name, its_facts, its_value) in combinations(
        stated, 2
    ):
        if name != its_name:
            continue
        if facts.get("rising") and its_facts.get("rising") and its_value < value:
            return False
        if "per" in facts and _span_of(token) == _span_of(later) and its_value != value:
            return False
    return all(_is_a_forest(_nodes(*forest)) for forest in _forests(layout, tokens))


def _span_of(token):
    return token.segment, token.indices


def _forests(layout, tokens):
    """Each tree fact, with the (pos, token) of the tokens whose segments state it."""
    forests = {}
    for pos, token in enumerate(tokens):
        if tree := layout.options[token.segment].get("tree"):
            forests.setdefault(frozenset(tree.items()), []).append((pos, token))
    return [(dict(tree), members) for tree, members in forests.items()]


def _nodes(tree, members):
    fields = [token.fields | {"pos": pos, "index": token.indices[0]} for pos, token in members]
    return [
        Node(*(own.get(tree[role], 0) if role in tree else None for role in Node._fields))
        for own in fields
    ]


def _is_a_forest(nodes):
    for at, node in enumerate(nodes):
        if any(node.is_above(earlier) and not earlier.is_above(node) for earlier in nodes[:at]):
            return False
        above = [earlier for earlier in nodes[:at] if earlier.is_above(node)]
        if node.depth is not None and any(each.depth >= node.depth for each in above):
            return False
        if not all(one.is_above(other) for one, other in combinations(above, 2)):
            return False
    return True


def fit_facts(layout, rng, tokens):
    """Draws anew each field that a fact speaks of. It passes over padding."""
    tokens = [token for token in tokens if token.valid]
    for name in dict.fromkeys(name for facts in layout.facts.values() for name in facts):
        _fit_field(layout, rng, name, [t for t in tokens if name in layout.facts[t.segment]])
    for tree, members in _forests(layout, tokens):
        _fit_tree(rng, tree, members)


def vary_within_facts(layout, rng, tokens):
    """Moves a few attrs, as far as the facts allow, to values that `fit_facts` never draws."""
    stated = [t for t in tokens if layout.facts[t.segment] or "tree" in layout.options[t.segment]]
    for token in rng.sample(stated, min(3, len(stated))):
        if attrs := layout.options[token.segment].get("attrs"):
            name = rng.choice(attrs)
            before = token.fields[name]
            token.fields[name] += rng.choice([-9, -2, -1, 1, 2, 9])
            if not meets_facts(layout, tokens):
                token.fields[name] = before


def _fit_field(layout, rng, name, tokens):
    draws = []  # each is the tokens that share a value, whether it rises, and its bounds
    for (segment, _), run in groupby(tokens, _span_of):
        facts, span = layout.facts[segment][name], list(run)
        low, high = (0, 1) if name in layout.options[segment].get("tags", []) else _UNBOUNDED
        bounds = layout.value(facts.get("min", low)), layout.value(facts.get("max", high))
        sharing = [span] if "per" in facts else [[token] for token in span]
        draws += [(each, facts.get("rising"), *bounds) for each in sharing]
    reached = _UNBOUNDED[0]
    for at, (sharing, rises, low, high) in enumerate(draws):
        if rises:
            ceiling = min(its_high for _, also, _, its_high in draws[at:] if also)
            value = reached = min(ceiling, max(reached, low) + rng.choice([0, 0, 0, 1, 1, 2]))
        else:
            value = rng.randint(low, high)
        for token in sharing:
            token.fields[name] = value


def _fit_tree(rng, tree, members):
    given = [node.enter for node in _nodes(tree, members)]
    is_free = tree["enter"] not in ("pos", "index")
    in_any_order = is_free and rng.random() < 0.5  # or else depth first
    paths = []  # for each node, those above it and then itself
    for node in range(len(members)):
        above = (rng.choice(paths) if in_any_order else paths[-1]) if paths else []
        shares_its_number = node and not is_free and given[node] == given[node - 1]
        if not shares_its_number and rng.random() < 0.5:
            above = above[: rng.randint(0, len(above))]
        paths.append([*above, node])
    if is_free:
        enters, exits = _depth_first_times(rng, paths)
    else:
        enters, exits = given, list(given)
        for path in paths:
            for node in path:
                exits[node] = given[path[-1]]
    for (_, token), path, enter, leave in zip(members, paths, enters, exits, strict=True):
        token.fields[tree["exit"]] = leave
        if is_free:
            token.fields[tree["enter"]] = enter
        if "depth" in tree:
            token.fields[tree["depth"]] = len(path) - 1


def _depth_first_times(rng, paths):
    """Each node's `enter` and `exit`, by one of the usual ways to number a walk."""
    children, walk = {}, []
    for path in rng.sample(paths, len(paths)):
        children.setdefault(path[-2] if len(path) > 1 else None, []).append(path[-1])

    def visit(parent):
        for child in children.get(parent, []):
            walk.append((child, "enter"))
            visit(child)
            walk.append((child, "exit"))

    visit(None)
    numbering = rng.choice(["one clock", "two clocks", "closed", "half-open"])
    times, seen = {}, Counter()
    for node, step in walk:
        if numbering == "one clock":
            times[node, step] = seen.total()
        elif numbering == "two clocks":
            times[node, step] = seen[step]
        else:
            times[node, step] = seen["enter"] - (step == "exit" and numbering == "closed")
        seen[step] += 1
    return ([times[node, step] for node in range(len(paths))] for step in ("enter", "exit"))
