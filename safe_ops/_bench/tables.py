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
