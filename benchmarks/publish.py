"""Writing the figures of a whole run into the docs, and drawing the README's chart."""

import platform
from pathlib import Path

import matplotlib
import torch

DOCS = Path(__file__).parents[1] / "docs"
MARKER = "<!-- The rest of this page is written by `make bench ONLY=--publish`. -->"
HEADLINES = {
    "Nested lists": ("3,000 rows of 1-6, ints", "foldedtensor"),
    "Token batches": ("32 records of ids and labels, with a mask", "foldedtensor per field"),
    "500 short tensors": ("500 short tensors", "pad_sequence"),
    "Spectrograms": ("32 spectrograms of 200-1,600 by 80", "pad_sequence"),
    "Embeddings from rows": ("512 by 24: build from rows", "NumPy per column"),
    "Epoch from a table": ("32,768 rows, 8 list columns, batches of 256", "Arrow take and NumPy"),
    "8 short tensors": ("8 short tensors", "pad_sequence"),
}


def publish(lines, results):
    page = DOCS / "benchmarks.md"
    versions = (
        f"Python {platform.python_version()}, torch {torch.__version__}, {platform.machine()}."
    )
    introduction = page.read_text().partition(MARKER)[0]
    page.write_text("\n".join([introduction + MARKER, "", versions, *lines, ""]))
    draw({(result.case, result.peer): result.ratio for result in results})


def draw(ratios):
    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 2.4), layout="constrained")
    labels = [f"{name}, against {peer}" for name, (_, peer) in HEADLINES.items()]
    values = [ratios[key] for key in HEADLINES.values()]
    bars = axes.barh(labels, values, color=["#2a6fb0" if v >= 1 else "#b0552a" for v in values])
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("times as fast as the peer, one thread")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
