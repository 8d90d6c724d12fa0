"""Usage: python -m benchmarks [SUITE[:WORDS] ...]"""

import importlib
import sys

import torch

from .harness import HEADER, Figure, measure

SUITES = ["lists", "arrays", "options", "embedding", "pipes", "tables", "workers"]


def main(selection):
    torch.set_num_threads(1)
    for entry in selection or SUITES:
        name, _, words = entry.partition(":")
        suite = importlib.import_module(f"benchmarks.{name}")
        print(f"\n### {suite.__doc__.splitlines()[0].rstrip('.')}\n\n{HEADER}")
        for case in suite.cases():
            if isinstance(case, Figure):
                print(case.row(), flush=True)
            elif words in case.name:
                for result in measure(case):
                    print(result.row(), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
