"""Specs of any size, drawn from a seed."""

import json
import random
import re
from typing import Any


def generated_spec(seed: int, staged: bool, size: int = 50) -> str:
    """`size` segments, a multiple of 5, as many checks, and about four times as many rules."""
    rng = random.Random(seed)
    names = [f"s{number}" for number in range(size)]
    layout: list[Any] = []
    for first in range(0, size, 5):
        layout += [{names[first]: {"tags": ["marked"]}}, {names[first + 1]: {"min": 1}}]
        layout += [{"repeat": "n", "of": [{name: 1} for name in names[first + 2 : first + 4]]}]
        layout += [{names[first + 4]: {"length": {"min": 1}, "generated": first == size - 5}}]
    rules = {f"{name} sees {name} causally" for name in names}
    rules |= {f"{names[at + 1]} sees {names[at]} causally" for at in range(size - 1) if staged}
    while len(rules) < 4 * size:
        query = rng.randrange(1, size)
        key = rng.randrange(max(0, query // 5 * 5 - 1) if staged else 0, query)
        both_repeat = query % 5 in (2, 3) and key % 5 in (2, 3)
        index = rng.choice(["[i]", "[<i]", "[i-1]"]) if both_repeat else ""
        tag = rng.choice(["", ".marked"]) if key % 5 == 0 else ""
        guard = rng.choice(["", "", "", " if flag"])
        rules.add(f"s{query}{'[i]' * both_repeat} sees s{key}{index}{tag}{guard}")
    checks = {"no_future": "all never reaches later all"}
    while len(checks) < size:
        early, late = sorted(rng.sample(range(size), 2))
        gate = min(late, early // 5 * 5 + 4)
        checks[f"c{len(checks)}"] = rng.choice(
            [
                f"s{early} never reaches s{late}",
                f"s{late} never sees s{early}",
                f"s{late} never reaches s{early} except via s{gate}",
                f"s{late} never reaches s{early}",
                f"s{late} reaches s{early}",
            ]
        )
    params = {"n": {"default": 4, "min": 1}, "flag": False}
    spec = {"params": params, "layout": layout, "rules": sorted(rules), "checks": checks}
    return json.dumps(spec, indent=1)


def nested_spec(seed: int, size: int) -> str:
    """The staged spec as one turn of many, with facts and two kinds of head."""
    spec = json.loads(generated_spec(seed, staged=True, size=size))
    for item in spec["layout"][::4]:
        (options,) = item.values()
        options["tags"] = {"marked": {"per": "span"}}

    def in_turn(selector: re.Match[str]) -> str:
        segment, inner = selector.groups()
        return f"{segment}[t, {inner}]" if inner else f"{segment}[t]"

    rules = [re.sub(r"(s\d+)(?:\[(.+?)\])?", in_turn, rule) for rule in spec["rules"]]
    rules = [rule.replace("if flag", "if far") for rule in rules]
    last = f"s{size - 1}"
    spec["rules"] = [*rules, f"{last}[t] sees {last}[<t] if far"]
    spec["layout"] = [{"repeat": "any", "of": spec["layout"]}]
    return json.dumps(spec | {"heads": [{"near": 3}, {"far": 1}]}, indent=1)
