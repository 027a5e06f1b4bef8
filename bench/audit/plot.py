"""Draws the layer's counts beside those of transformers' default experts."""

import json
from pathlib import Path

_FIGURES = {
    "outside_mb": "MB moved outside\nthe experts' matmuls",
    "saved_per_token": "Bytes saved for\nbackward, per token",
    "launches": "Launches",
}
_SIDES = (("layer", "switch_kernels", "#0b5cad"), ("transformers", "transformers", "#e69f00"))


def plot_counts(source: Path, path: Path) -> None:
    """From an audit's JSON. Each pair of bars is scaled to transformers' count."""
    from matplotlib.figure import Figure

    steps = {record["step"]: record for record in json.loads(source.read_text())["steps"]}
    cases = [
        case
        for work, case in map(str.split, steps)
        if work == "transformers" and steps[f"layer {case}"]["saved_per_token"]
    ]
    figure = Figure(figsize=(8.4, 1.4 + 0.42 * len(cases)), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(_FIGURES), sharey=True)
    for axes, (field, title) in zip(panels, _FIGURES.items(), strict=True):
        for side, (work, label, colour) in enumerate(_SIDES):
            counts = [steps[f"{work} {case}"][field] for case in cases]
            theirs = [steps[f"transformers {case}"][field] for case in cases]
            shares = [count / whole for count, whole in zip(counts, theirs, strict=True)]
            places = [place - 0.2 + 0.4 * side for place in range(len(cases))]
            bars = axes.barh(places, shares, 0.38, color=colour, label=label)
            axes.bar_label(bars, [f"{count:,.0f}" for count in counts], padding=3, size=8)
        axes.set(xlim=(0, 1.3), xticks=[], ylim=(len(cases) - 0.5, -0.5))
        axes.set_title(title, loc="left", size=10)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    panels[0].set_yticks(range(len(cases)), [case.replace(":", ", ") for case in cases])
    figure.suptitle("One training step in bf16: counts, not timings. Shorter is better.", size=10)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    figure.savefig(path)
