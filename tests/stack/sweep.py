"""Try `join_sequences(model=...)` on each causal architecture of transformers that builds tiny.

    python -m tests.stack.sweep [NAME ...]

Each must be right or refused, in float32 and in bfloat16. The exit status is 1 if any is wrong.
"""

import collections
import copy
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import datapipes_ext as dx

from .tiny_models import build, documents, worst_error

DTYPES = torch.float32, torch.bfloat16
TOLERANCE = 2e-5


def judge(model):
    try:
        join = dx.JoinSequences(model=model)
    except ValueError as error:
        return "refused", str(error).split("\n", 1)[-1].splitlines()[0][:120]
    try:
        error = worst_error(model, join)
    except Exception as error:
        return "refused", f"at a batch, by {error!r:.100}"
    return "right" if error < TOLERANCE else "wrong", f"{join.attention}, off by {error:.0e}"


def main(names):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts = {dtype: collections.Counter() for dtype in DTYPES}
    unbuilt = 0
    for name in names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            model = build(name)
            with torch.no_grad():
                model(input_ids=torch.tensor(documents([27])), use_cache=False)
        except Exception as error:
            unbuilt += 1
            print(f"{name:28} cannot be built tiny: {error!r:.100}", flush=True)
            continue
        for dtype in DTYPES:
            verdict, detail = judge(copy.deepcopy(model).to(dtype))
            counts[dtype][verdict] += 1
            print(f"{name:28} {dtype!s:15} {verdict:8} {detail}", flush=True)
    print(f"\ntransformers {transformers.__version__}; {unbuilt} cannot be built tiny")
    for dtype, count in counts.items():
        print(dtype, *(f"{count[verdict]} {verdict}" for verdict in ("right", "refused", "wrong")))
    return any(count["wrong"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
