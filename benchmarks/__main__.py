"""Usage: python -m benchmarks [SUITE[:WORDS] ... | --publish]"""

import importlib
import sys

import torch

from .harness import HEADER, Case, measure

SUITES = [
    "training",
    "pipelines",
    "lists",
    "arrays",
    "records",
    "options",
    "embedding",
    "sequences",
    "mixing",
    "tables",
    "views",
    "ragged",
    "features",
    "parquet",
    "corpora",
    "loading",
    "workers",
    "pipes",
    "front_ends",
    "growth",
]


def run(selection):
    """Yield each line of the report."""
    for entry in selection:
        name, _, words = entry.partition(":")
        suite = importlib.import_module(f"benchmarks.{name}")
        yield f"\n### {suite.__doc__.splitlines()[0].rstrip('.')}\n\n{HEADER}"
        for case in suite.cases():
            if words in case.name:
                results = measure(case) if isinstance(case, Case) else [case]
                yield from (result.row() for result in results)


def main(arguments):
    torch.set_num_threads(1)
    if arguments == ["--publish"]:
        importlib.import_module("benchmarks.publish").publish()
        return
    if unknown := [entry for entry in arguments if entry.partition(":")[0] not in SUITES]:
        sys.exit(f"There is no suite {unknown[0]!r}. The suites are {', '.join(SUITES)}.")
    for line in run(arguments or SUITES):
        print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
