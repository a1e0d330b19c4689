"""Prints Markdown tables, a row at a time."""


def table_header(*titles: str) -> None:
    print()
    table_row(*titles)
    print("|" + "---|" * len(titles))


def table_row(*cells: str | float | None) -> None:
    texts = [
        "" if cell is None else cell if isinstance(cell, str) else f"{cell:.{2 + (cell < 0.1)}f}"
        for cell in cells
    ]
    print("| " + " | ".join(texts) + " |", flush=True)


def against(figure: float, target: float | None, *, at_least: bool = False) -> str:
    """A figure beside its target, which is an upper bound unless it is said to be a lower one."""
    if target is None:
        return f"{figure:.2f}"
    is_missed = figure < target if at_least else figure > target
    return f"{figure:.2f} ({target}{' MISSED' * is_missed})"
