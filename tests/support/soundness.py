"""Holds the prover's verdicts on random specs and claims against the token-level oracle.

For a long run: python -m tests.support.soundness FIRST_SEED SPECS
"""

import sys
from collections import Counter

import perceive_graph as pg
from tests.support.oracle import Oracle, Token
from tests.support.random_specs import RandomSpec, random_params

CLAIMS_PER_SPEC = 8
DOCUMENTS_PER_SPEC = 40


def witness_document(witness):
    spans = [(span.segment, span.number) for span in witness.sequence]
    labels = [(s.segment, s.number) for s in witness.sequence for _ in range(s.length)]
    tokens = [
        Token(segment, index, fields={n: at[pos] for n, at in witness.fields.items() if pos in at})
        for pos, (segment, index) in enumerate(labels)
    ]
    return dict(witness.params), tokens, spans


def random_document(generator):
    params = random_params(generator.rng)
    oracle = Oracle(generator.spec, **params)
    spans = oracle.random_spans(generator.rng, most_repeats=generator.rng.choice([1, 2, 4]))
    longest = generator.rng.choice([1, 1, 2, 3])
    tokens = [
        token for span in spans for token in oracle.random_span(generator.rng, *span, longest)
    ]
    return params, tokens, spans


def admitted(oracle, spans, tokens):
    rest = list(spans)
    for kind, count, names in oracle.blocks:
        own = [span for span in rest if span[0] in names]
        order = [name for name, _ in own]
        if own != rest[: len(own)] or own != [(s, order[:n].count(s)) for n, s in enumerate(order)]:
            return False
        turns = len(own) // len(names) if count is None else count
        if kind != "mix" and order != names * turns:
            return False
        rest = rest[len(own) :]
    lengths = Counter((token.segment, token.index) for token in tokens)
    ranges = {span: oracle.length_range(span[0]) for span in spans}
    return all(
        low <= lengths[span] and (high is None or lengths[span] <= high)
        for span, (low, high) in ranges.items()
    )


def load_with_claims(generator):
    """The spec with those of its random claims that have something to speak of."""
    claims = {f"claim{number}": generator.claim() for number in range(CLAIMS_PER_SPEC)}
    try:
        return generator.load(claims), claims
    except pg.SpecError as error:
        if not all("nothing to speak of" in problem.message for problem in error.problems):
            raise
        claims = {name: text for name, text in claims.items() if f"'{name}'" not in str(error)}
        return generator.load(claims), claims


def trial(seed):
    """The verdicts on one random spec, and a description of each that the oracle contradicts."""
    generator = RandomSpec(seed, layered=True)
    spec, claims = load_with_claims(generator)
    report = spec.check(warnings=False)
    documents = [random_document(generator) for _ in range(DOCUMENTS_PER_SPEC)]
    false = []
    for name, result in report.items():
        if result.verdict == "refuted":
            params, tokens, spans = document = witness_document(result.witness)
            oracle = Oracle(generator.spec, **params)
            documents.append(document)
            broken = oracle.violations({name: claims[name]}, tokens, spans)
            if not (broken and admitted(oracle, spans, tokens)):
                false.append(f"seed {seed}: {result}")
    held = {name: claims[name] for name in report if report[name].verdict != "refuted"}
    for params, tokens, spans in documents:
        for name in Oracle(generator.spec, **params).violations(held, tokens, spans):
            result = report[name]
            if result.verdict == "proved" or len(tokens) <= result.holds_up_to:
                false.append(f"seed {seed}: {result} fails with {params} on {tokens}")
                del held[name]
    return [result.verdict for result in report.values()], false


if __name__ == "__main__":
    first, specs = map(int, sys.argv[1:])
    totals = Counter()
    for seed in range(first, first + specs):
        verdicts, false = trial(seed)
        totals.update(verdicts + ["false"] * len(false))
        for line in false:
            print(line)
    print(dict(totals))
    sys.exit(totals["false"] > 0)
