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
    r"\bnever\b.*\bwithin\b": "a 'never' holds at any depth; 'within' goes with a plain 'reaches'",
    r"\bexcept\s+(through|by|using|with)\b|(?<!except )\bvia\b": "write 'except via'",
}
_ANYWHERE = {
    r"\babs\s*\(": "there is no abs; write two comparisons joined by 'and'",
    r"\bwhere\b((?!\bif\b).)*\bor\b": "a 'where' has no 'or'; write a line for each case",
    r"\bif\b.*\bwhere\b": "'where' goes before 'if'",
    r"^((?!\b(where|if)\b).)*\band\b": "join selectors with a comma",
}


def hint_for(text: str, kind: str) -> str | None:
    """Advice for a rule, check or selector that does not parse."""
    if kind == "expression":
        return None
    hints = {"rule": _IN_RULES, "check": _IN_CHECKS, "selector": {}}[kind] | _ANYWHERE
    words = " ".join(text[:1000].split())  # the patterns take quadratic time
    return next((hint for pattern, hint in hints.items() if re.search(pattern, words)), None)
