"""What to write instead, for the mistakes that people make in rules and checks."""

import re

# The first that matches the whole text is given, so the more telling ones stand first.
_IN_RULES = {
    r"\b(never|reaches)\b": "this is a claim, so it goes under 'checks'; rules only add edges",
    r"\b(where|if)\b.*\bcausally\b": "'causally' goes before 'where' and 'if'",
    r"\bbidirectional": "without 'causally', a rule looks both ways already",
}
_IN_CHECKS = {
    r"^(?!.*\bnever\b).*\bsees\b": (
        "claim an edge as 'A reaches B within 1 layer', or move this to 'rules' to allow one"
    ),
    r"\bnever sees\b.*\bwithin\b": "an edge takes one layer; 'within' goes with 'reaches'",
    r"\bnever \w+ every\b": "a 'never' speaks of every pair already, so leave 'every' out",
    r"(?<!never )\breaches all \w": "for each token of a selector, write 'reaches every'",
    r"\bwithin\b.*\bexcept via\b": "'except via' goes before 'within'",
    r"\bwhere\b.*\bwithin\b": "'within' goes before 'where'",
    r"\bexcept\s+(through|by|using|with)\b|(?<!except )\bvia\b": "write 'except via'",
}
_IN_BOTH = {
    r"\bwhere\b((?!\bif\b).)*\bor\b": "a 'where' has no 'or'; write a line for each case",
    r"\bif\b.*\bwhere\b": "'where' goes before 'if'",
}
_ANYWHERE = {r"^((?!\b(where|if)\b).)*\band\b": "join selectors with a comma"}


def hint_for(text: str, kind: str) -> str | None:
    """Advice for a rule, check or selector that does not parse."""
    if kind == "expression":
        return None
    hints = {"rule": _IN_RULES | _IN_BOTH, "check": _IN_CHECKS | _IN_BOTH, "group": {}}[kind]
    hints |= _ANYWHERE
    words = " ".join(text[:1000].split())  # the patterns take quadratic time
    return next((hint for pattern, hint in hints.items() if re.search(pattern, words)), None)
