"""`python -m tests.differential FIRST [STOP [STEP]]` runs a range of seeds. See docs/testing.md."""

import argparse
import os
import time
import traceback
import warnings

_MOST_FAILURES = 10


def main():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported
    import torch

    from tests.differential.paths import PATHS
    from tests.differential.runner import FAILURES, FORMS, Tally, run

    parser = argparse.ArgumentParser("python -m tests.differential")
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, nargs="?", help="one past the last; by default one seed")
    parser.add_argument("step", type=int, nargs="?", default=1, help="from one seed to the next")
    parser.add_argument("--only", action="append", choices=PATHS, help="give every seed to this")
    given = parser.parse_args()
    seeds = range(given.first, given.first + 1 if given.stop is None else given.stop, given.step)

    torch.set_num_threads(1)
    # Triton's interpreter computes with NumPy, which warns of the NaN in hidden tokens.
    warnings.filterwarnings("ignore", "(invalid value|overflow|All-NaN)", RuntimeWarning)
    tally, failed = Tally(), []
    for seed in seeds:
        try:
            run([seed], tally, given.only or PATHS, every_seed=bool(given.only))
        except FAILURES:
            traceback.print_exc()
            failed.append(seed)
        if len(failed) == _MOST_FAILURES:
            raise SystemExit(f"stopped, since these seeds failed: {failed}")
    print(f"{'path':28}{'cases':>8}{'seconds':>9}", *(f"{form:>8}" for form in FORMS))
    for name in given.only or PATHS:
        by_form = (f"{tally.cases_by_form[name, form]:8,}" for form in FORMS)
        print(f"{name:28}{tally.cases[name]:8,}{tally.seconds[name]:9.1f}", *by_form)
    print("\ncases with")
    for name, count in sorted(tally.features.items()):
        print(f"{name:28}{count:8,}")
    print(f"\n{len(seeds):,} seeds in {time.process_time():.0f} s of processor time")
    if failed:
        raise SystemExit(f"{len(failed)} failed: {failed}")


if __name__ == "__main__":
    main()
