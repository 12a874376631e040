"""Draws docs/performance.png from the tables in docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure

_PAGE = Path(__file__).parent.parent / "docs/performance.md"


def _row(label: str) -> list[str]:
    line = next(line for line in _PAGE.read_text().splitlines() if line.startswith(f"| {label} |"))
    return [cell.strip().replace(",", "") for cell in line.split("|")[2:-1]]


def main() -> None:
    cpu_rows = ("Floor", "Ours", "tf_keras with oneDNN", "Keras 3 under XLA", "PyTorch", "Keras 3")
    floor, peer, ours = _row("float16")[:3]
    panels = {
        "H100, float16, batch 128": {"Floor": floor, "Ours": ours, "cuDNN Ex": peer},
        "Two Xeon cores, float32, batch 32, as installed": {row: _row(row)[0] for row in cpu_rows},
    }
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    figure.suptitle("ResNet-50's 53 batch norms, forward and backward")
    for axes, (title, times) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        colors = ["#cccccc", "#1f77b4", *["#888888"] * (len(times) - 2)]
        axes.bar_label(
            axes.barh(list(times), list(map(float, times.values())), color=colors), padding=3
        )
        axes.set_title(title, fontsize="medium")
        axes.set_xlabel("milliseconds; less is better")
        axes.margins(x=0.12)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(_PAGE.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
