"""Draws ratios as grouped bars, and pairs of them as points."""

from pathlib import Path

from matplotlib.figure import Figure


def draw(
    ratios: dict[str, dict[str, float]], axis_label: str, path: Path, *, log: bool = False
) -> None:
    rivals = list({name: None for row in ratios.values() for name in row})
    figure = Figure(figsize=(8, 1 + 0.42 * len(ratios)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(rivals)
    for place, (rival, colour) in enumerate(zip(rivals, ("#1f6fb4", "#b0b0b0"), strict=False)):
        rows = [(i, row[rival]) for i, row in enumerate(ratios.values()) if rival in row]
        centres = [i - 0.4 + (place + 0.5) * height for i, _ in rows]
        bars = axes.barh(centres, [value for _, value in rows], height, label=rival, color=colour)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel=axis_label, xscale="log" if log else "linear")
    axes.margins(x=0.12)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    _save(figure, path)


def scatter(points: dict[str, dict[str, tuple[float, float]]], path: Path) -> None:
    """Each model's time and peak under each rival, joined by a line."""
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    for row in points.values():
        axes.plot(*zip(*row.values(), strict=True), color="#dddddd", linewidth=0.8, zorder=0)
    for rival, colour in zip(next(iter(points.values())), ("#1f6fb4", "#808080"), strict=True):
        times, peaks = zip(*(row[rival] for row in points.values()), strict=True)
        axes.scatter(times, peaks, s=110, color=colour, label=rival)
    for number, row in enumerate(points.values(), 1):
        for point in row.values():
            axes.annotate(str(number), point, ha="center", va="center", color="white", fontsize=6)
    key = "\n".join(f"{number}  {label}" for number, label in enumerate(points, 1))
    axes.text(1.02, 1, key, transform=axes.transAxes, va="top", fontsize=8, linespacing=1.5)
    axes.scatter(1, 1, color="black", marker="x", label="stock")
    axes.set(
        xlabel="time, as a share of stock's",
        ylabel="peak memory, as a share of stock's",
        ylim=(0, 1.05),
    )
    axes.margins(x=0.15)
    axes.legend(frameon=False)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"\nplot: {path}")
