"""Draws the layer step of the package and of its peers, for the README."""

from pathlib import Path

from bench.results import OURS, Results, Row, fastest_peer

# The legend's name, colour and marker of each contender.
_STYLES = {
    OURS: ("switch_kernels", "#0b5cad", "s"),
    "transformers-grouped": ("transformers, grouped_mm", "#e69f00", "o"),
    "transformers-batched": ("transformers, batched_mm", "#8c6d31", "P"),
    "liger": ("Liger-Kernel", "#d55e00", "^"),
    "te-grouped": ("TransformerEngine + grouped_mm", "#009e73", "D"),
    "padded-compiled": ("padded bmm, torch.compile", "#cc79a7", "v"),
    "sonicmoe": ("SonicMoE", "#444444", "X"),
}
_WORK = "layer step"


def _best_races(results: Results) -> dict[str, dict[str, Row]]:
    """Everyone in a CUDA graph if they can be, and otherwise eager."""
    races = results.races(_WORK, "eager") | results.races(_WORK, "graph")
    return {case: race for case, race in races.items() if OURS in race and fastest_peer(race)}


def plot(results: Results, path: Path) -> None:
    """A row for each case, with each contender's speed as a share of the roofline."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    races = _best_races(results)
    figure = Figure(figsize=(8.4, 1.9 + 0.25 * len(races)), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, (label, colour, marker) in _STYLES.items():
        rows = {place: race[name] for place, race in enumerate(races.values()) if name in race}
        speeds = [results.roofline(row) / row.microseconds for row in rows.values()]
        if name == OURS:
            axes.barh(list(rows), speeds, 0.66, color=colour, alpha=0.45, label=label)
        elif rows:
            style = {"color": colour, "marker": marker, "edgecolors": "white", "linewidths": 0.5}
            axes.scatter(speeds, list(rows), 46, label=label, zorder=3, **style)  # type: ignore[arg-type]

    beside = axes.get_yaxis_transform()
    axes.text(1.02, -0.7, "over the\nfastest peer", transform=beside, size=8, va="bottom")
    for place, race in enumerate(races.values()):
        peer = fastest_peer(race)
        assert peer is not None
        ratio = peer.microseconds / race[OURS].microseconds
        axes.text(1.02, place, f"{ratio:.2f}x", transform=beside, va="center", weight="bold")
    axes.set_yticks(range(len(races)), [case.replace(":", ", ") for case in races])
    axes.set(ylim=(len(races) - 0.4, -0.6), xlim=(0, max(1, axes.get_xlim()[1])))
    axes.set_xlabel("Speed as a share of the roofline (further right is faster)")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", alpha=0.25)
    axes.set_title(f"One layer step on an {results.machine.environment['device']}", loc="left")
    handles, labels = axes.get_legend_handles_labels()  # the bars come last
    order = [-1, *range(len(labels) - 1)]
    figure.legend(
        [handles[i] for i in order],
        [labels[i] for i in order],
        loc="outside lower center",
        ncols=3,
        frameon=False,
        fontsize=9,
    )
    figure.savefig(path)
