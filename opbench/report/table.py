"""Laying out a table for a terminal, with no cell cropped or wrapped."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rich.cells import cell_len
from rich.text import Text

from opbench.report.text import printable


@dataclass
class Row:
    cells: list[str]
    # By column.
    styles: dict[int, str] = field(default_factory=dict)
    below: list[str] = field(default_factory=list)


class Table:
    """Where it is too wide, up to `labels` of its first columns move to a line of their own above their rows."""

    def __init__(
        self, headers: Sequence[str], is_text: Sequence[bool], rows: Sequence[Row], labels: int, width: int
    ) -> None:
        lines = [headers, *(row.cells for row in rows)]
        widths = [max(cell_len(_one_line(cell)) for cell in column) for column in zip(*lines, strict=True)]
        for moved in range(labels + 1):
            self._moved, self._is_text = moved, is_text[moved:]
            # A column of figures has no room for the headers of the columns that moved.
            joined = moved + is_text[moved]
            names, rest = [" / ".join(headers[:joined])], list(headers[joined:])
            self._title, self._headers = ([], names + rest) if is_text[moved] else (names, rest)
            self._widths = [max(widths[moved] + bool(moved), cell_len(self._headers[0])), *widths[moved + 1 :]]
            if self._width(gap=1) <= width:
                break
        self._gap = 2 if self._width(gap=2) <= width else 1
        self._label = ""

    def _width(self, gap: int) -> int:
        return sum(self._widths) + gap * (len(self._widths) - 1)

    def _line(self, cells: Sequence[str], styles: dict[int, str]) -> Text:
        line = Text()
        for column, (cell, width, is_text) in enumerate(zip(cells, self._widths, self._is_text, strict=True)):
            cell = _one_line(cell)
            padding = " " * (width - cell_len(cell))
            line.append("" if is_text else padding)
            line.append(cell, styles.get(column + self._moved))
            line.append((padding if is_text else "") + " " * self._gap)
        line.rstrip()
        return line

    def head(self) -> list[Text]:
        self._label = ""
        header = self._line(self._headers, {})
        header.stylize("bold")
        return [
            *(Text(_one_line(each), "bold") for each in self._title),
            header,
            Text("─" * self._width(self._gap), "dim"),
        ]

    def lines(self, row: Row) -> list[Text]:
        label = _one_line(" ".join(filter(None, row.cells[: self._moved])))
        above = [Text(label)] if label and label != self._label else []
        self._label = label
        first, *rest = row.cells[self._moved :]
        return [*above, self._line([" " * bool(self._moved) + first, *rest], row.styles)]


def _one_line(cell: str) -> str:
    return printable(cell).replace("\n", " ").replace("\t", " ")
