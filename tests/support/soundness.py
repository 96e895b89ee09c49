"""Holds the prover's verdicts on random specs and claims against the token-level oracle.

For a long run: python -m tests.support.soundness FIRST_SEED SPECS
"""

import argparse
import time
import traceback
from collections import Counter, defaultdict
from typing import NamedTuple

import yaml

import perceive_graph as pg
from tests.support.oracle import Oracle, Token
from tests.support.oracle_facts import fit_facts, vary_within_facts
from tests.support.oracle_layout import index_of
from tests.support.random_specs import RandomSpec, random_params
from tests.support.rich_specs import RichSpec

CLAIMS_PER_SPEC = 8
DOCUMENTS_PER_SPEC = 40
_MOST_SPANS = 24  # where blocks nest, a few documents would take most of the time
_MOST_TOKENS = 400  # in a witness; the oracle's time is cubic in them
_COLUMNS = "claims", "proved", "refuted", "bounded", "false"


class Outcome(NamedTuple):
    verdict: str
    forms: set
    contradiction: str | None  # what the oracle has against the verdict


def witness_document(witness):
    spans = [(span.segment, index_of(span.indices)) for span in witness.sequence]
    labels = [(s.segment, index_of(s.indices)) for s in witness.sequence for _ in range(s.length)]
    tokens = [
        Token(segment, index, fields={n: at[pos] for n, at in witness.fields.items() if pos in at})
        for pos, (segment, index) in enumerate(labels)
    ]
    return dict(witness.params), tokens, spans


def random_document(generator):
    rng = generator.rng
    while True:
        params = random_params(rng)
        oracle = Oracle(generator.spec, **params)
        spans = oracle.random_spans(rng, most_repeats=rng.choice([1, 2, 4]))
        if oracle.nesting == 1 or len(spans) <= _MOST_SPANS or rng.random() < 0.02:
            break
    longest = rng.choice([1, 1, 2, 3])
    tokens = [token for span in spans for token in oracle.random_span(rng, *span, longest)]
    fit_facts(oracle, rng, tokens)
    vary_within_facts(oracle, rng, tokens)
    return params, tokens, spans


def load_with_claims(generator, breaks=()):
    """The spec with those of its random claims that have something to speak of."""

    def load(claims):
        listed = [name for name in breaks if name in claims]
        return pg.loads(
            generator.text(claims) + (yaml.safe_dump({"breaks": listed}) if listed else "")
        )

    claims = {f"claim{number}": generator.claim() for number in range(CLAIMS_PER_SPEC)}
    try:
        return load(claims), claims
    except pg.SpecError as error:
        if not all("nothing to speak of" in problem.message for problem in error.problems):
            raise
        claims = {name: text for name, text in claims.items() if f"'{name}'" not in str(error)}
        return load(claims), claims


def outcomes(generator, breaks=()):
    """An `Outcome` for each of a spec's random claims. `breaks` names some of them."""
    spec, claims = load_with_claims(generator, breaks)
    report = spec.check(warnings=False)
    documents = [random_document(generator) for _ in range(DOCUMENTS_PER_SPEC)]
    against = {}
    forms = {name: generator.forms(claim) for name, claim in claims.items()}
    for name, result in report.items():
        if name in breaks and bool(result) != (result.verdict == "refuted"):
            against[name] = f"{result}\nunder 'breaks', only a refuted check passes"
        if result.verdict == "refuted" and _is_too_large(result.witness):
            forms[name].add("witness not tested")
        elif result.verdict == "refuted":
            document = witness_document(result.witness)
            if flaw := _flaw_of_witness(generator.spec, claims[name], *document):
                against[name] = f"{result}\n{flaw}"
            else:
                documents.append(document)
    held = {name: claims[name] for name in report if report[name].verdict != "refuted"}
    for number, (params, tokens, spans) in enumerate(documents):
        if not held or len(tokens) < 2:
            continue
        unseen_rounds = number % 4 // 3
        for name in Oracle(generator.spec, **params).violations(held, tokens, spans, unseen_rounds):
            result = report[name]
            if result.verdict == "proved" or len(tokens) <= result.holds_up_to:
                against[name] = f"{result} fails with {params} on {tokens}"
                del held[name]
    for name in forms.keys() & breaks:
        forms[name].add("breaks")
    return [Outcome(report[name].verdict, forms[name], against.get(name)) for name in claims]


def _is_too_large(witness):
    return witness.unlisted_spans or sum(span.length for span in witness.sequence) > _MOST_TOKENS


def _flaw_of_witness(spec, claim, params, tokens, spans):
    oracle = Oracle(spec, **params)
    if not oracle.admits(tokens, spans):
        return "the spec does not admit this witness"
    if not any(oracle.violations({"claim": claim}, tokens, spans, unseen) for unseen in range(3)):
        return "this witness does not break the claim"
    return None


def flat_outcomes(seed):
    return outcomes(RandomSpec(seed, layered=True))


def rich_outcomes(seed):
    return outcomes(RichSpec(seed), breaks=["claim0"] if seed % 4 == 0 else [])


def trial(seed, outcomes_of=flat_outcomes):
    """The verdicts on one random spec, and a description of each that the oracle contradicts."""
    found = outcomes_of(seed)
    false = [f"seed {seed}: {each.contradiction}" for each in found if each.contradiction]
    return [each.verdict for each in found], false


def _print_table(counts):
    print(f"{'form':22}", *(f"{column:>8}" for column in _COLUMNS), f"{'decided':>8}")
    for form, count in sorted(counts.items(), key=lambda entry: -entry[1]["claims"]):
        decided = 1 - count["bounded"] / count["claims"]
        print(f"{form:22}", *(f"{count[column]:8,}" for column in _COLUMNS), f"{decided:8.1%}")


def main():
    parser = argparse.ArgumentParser("python -m tests.support.soundness")
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("specs", type=int, help=f"each has up to {CLAIMS_PER_SPEC} claims")
    parser.add_argument("--flat", action="store_true", help="draw specs with none of the forms")
    parser.add_argument("--show", action="store_true", help="print each spec and its claims")
    given = parser.parse_args()
    counts, crashed = defaultdict(Counter), []
    for seed in range(given.first, given.first + given.specs):
        if given.show:
            generator = RandomSpec(seed, layered=True) if given.flat else RichSpec(seed)
            print(generator.text(load_with_claims(generator)[1]))
        try:
            found = flat_outcomes(seed) if given.flat else rich_outcomes(seed)
        except Exception:  # so that one fault does not cost the rest of a long run
            print(f"seed {seed}: {traceback.format_exc()}")
            crashed.append(seed)
            continue
        for verdict, forms, contradiction in found:
            if contradiction:
                print(f"seed {seed}: {contradiction}")
            for form in ["all", *forms, *(["any of these forms"] if forms else [])]:
                counts[form].update({"claims": 1, verdict: 1, "false": int(bool(contradiction))})
    _print_table(counts)
    print(f"{given.specs:,} specs in {time.process_time():.0f} s of processor time")
    if crashed or counts["all"]["false"]:
        raise SystemExit(f"{counts['all']['false']} false verdicts; seeds that raised: {crashed}")


if __name__ == "__main__":
    main()
