"""What ``memory_report()`` prints."""

import re
import textwrap
from collections import Counter
from collections.abc import Sequence

from torch import nn

from .trial import Figures

_MOST_ROWS = 8
_WORTH_A_CHANGE = 0.95  # Of the time. A smaller gain may be noise.


def _megabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:,.{1 if size >= 1e6 else 3}f}"


def _share(figure: float | None, stock: float | None) -> str:
    return f"{figure / stock:.2f}" if stock and figure is not None else "-"


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for label, *cells in rows:
        print(label.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def print_ways(figures: dict[str, Figures]) -> None:
    stock = figures["stock"]
    rows = [["way", "kept, MB", "share", "peak, MB", "share", "time, ms", "share"]]
    for way, (kept, peak, seconds) in figures.items():
        sizes = _megabytes(kept.total()), _share(kept.total(), stock.kept.total())
        peaks = _megabytes(peak), _share(peak, stock.peak)
        time = "-" if seconds is None else f"{seconds * 1e3:,.1f}"
        rows.append([way, *sizes, *peaks, time, _share(seconds, stock.seconds)])
    _print_table(rows)


def print_weights(model: nn.Module) -> None:
    weights = sum(t.nbytes for t in (*model.parameters(), *model.buffers()) if not t.is_sparse)
    gradients = sum(t.nbytes for t in model.parameters() if t.requires_grad and not t.is_sparse)
    print(
        f"\nBesides the peak, the weights take {_megabytes(weights)} MB and their gradients "
        f"{_megabytes(gradients)} MB. An optimizer's state comes on top."
    )


def _grouped(sizes: Counter[str], layers: dict[str, nn.Module]) -> Counter[str]:
    """Layers whose names differ only in their numbers make one row, if their class is the same."""
    groups: Counter[str] = Counter()
    for name, size in sizes.items():
        pattern = re.sub(r"(?<![^.])\d+(?![^.])|(?<=[a-z_])\d+(?=\.)", "*", name)
        label = f"{pattern} ({type(layers[name]).__name__})" if name else "the top level and loss"
        groups[label] += size
    return groups


def print_layers(figures: dict[str, Figures], model: nn.Module) -> None:
    layers = dict(model.named_modules())
    columns = {way: _grouped(each.kept, layers) for way, each in figures.items()}
    rows = [name for name, _ in sum(columns.values(), Counter[str]()).most_common(_MOST_ROWS)]
    if not rows:
        return
    table = [[name, *(_megabytes(sizes[name]) for sizes in columns.values())] for name in rows]
    rests = [sizes.total() - sum(sizes[name] for name in rows) for sizes in columns.values()]
    table += [["the rest", *map(_megabytes, rests)]] * any(rests)
    print()
    _print_table([["MB kept, by the layer that saved it", *columns], *table])


def print_norms(reasons: dict[str, str | None]) -> None:
    if not reasons:
        return
    fused = sum(reason is None for reason in reasons.values())
    print(f"\nUnder fuse(), {fused} of {len(reasons)} norms ran fused with an activation.")
    for reason in dict.fromkeys(filter(None, reasons.values())):
        names = ", ".join(name for name, each in reasons.items() if each == reason)
        print(f"  Not fused, because {reason}:")
        print(textwrap.fill(names, 100, initial_indent=" " * 4, subsequent_indent=" " * 4))


def print_layout(channels_last: float | None, as_it_is: float | None) -> None:
    if not (channels_last and as_it_is):
        return
    print(f"\nIn channels-last, that step takes {channels_last / as_it_is:.2f} of the time", end="")
    if channels_last < _WORTH_A_CHANGE * as_it_is:
        print(". It changes the last digits:\n\n    model.to(memory_format=torch.channels_last)")
    else:
        print(", so keep the layout as it is.")
