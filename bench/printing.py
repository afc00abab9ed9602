"""How figures are printed."""


def row(
    what: str,
    measured: float,
    unit: str,
    detail: str = "",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    target = ""
    if at_least is not None:
        target = f"at least {at_least}: {'met' if measured >= at_least else 'MISSED'}"
    if at_most is not None:
        target = f"at most {at_most}: {'met' if measured <= at_most else 'MISSED'}"
    print(f"{what:<50}{measured:>8.3f} {unit:<5}{target:<24}{detail}".rstrip(), flush=True)


def table(heads: list[str], rows: list[list[str]]) -> None:
    """In Markdown, and aligned for a terminal."""
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    print()
    for cells in (heads, ["-" * width for width in widths], *rows):
        print("|", " | ".join(map(str.ljust, cells, widths)), "|")
    print(flush=True)
