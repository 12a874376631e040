"""Draws docs/performance.png from the tables in docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure

_PAGE = Path(__file__).parent.parent / "docs/performance.md"
# The section and the column of each table, and the chart's title and axis.
_CHARTS = (
    ("Under XLA", "Times as fast", "model.fit with enable()", "times as fast as stock"),
    ("Under XLA", "With the same loop", "What fusing adds", "times as fast as stock in our loop"),
)


def _figures(section: str, name: str) -> dict[str, float]:
    text = _PAGE.read_text().partition(f"### {section}\n")[2].partition("\n#")[0]
    header, _, *rows = (line.split("|") for line in text.splitlines() if line.startswith("|"))
    column = header.index(f" {name} ")
    return {row[1].strip(): float(row[column].strip("* ")) for row in rows}


def main() -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(
        "Keras 3 on an H100, under XLA and in mixed float16 unless named "
        "(* and two-pass imitate older GPUs)"
    )
    for axes, (section, column, title, unit) in zip(
        figure.subplots(1, len(_CHARTS), sharey=True), _CHARTS, strict=True
    ):
        ratios = _figures(section, column)
        bars = axes.barh(list(ratios), list(ratios.values()))
        axes.bar_label(bars, fmt="%.2f", padding=-30, color="white")
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.set_title(title, fontsize="medium")
        axes.set_xlabel(unit)
        axes.yaxis.set_inverted(True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(_PAGE.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
