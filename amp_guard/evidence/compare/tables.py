"""A comparison as a workbook or a CSV file. Text from a log never becomes a formula."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from amp_guard.evidence.compare.rows import RTOL, Row
from amp_guard.vocabulary.errors import OptionError

Cell = str | float | None

_SIDE = ("dtype", "max", "min", "mean", "num_zero", "num_inf", "num_nan", "line")
_RATIOS = ("max", "min", "mean")
_COLUMNS = (
    *("op_type", "tensor_name", "numel", "abnormal", "reason"),
    *(f"{side}_{key}" for side in ("fp32", "low") for key in _SIDE),
    *(f"{key}_ratio" for key in _RATIOS),
)
_SHEET_ROWS = 2**20 - 1  # Excel's limit, less the header


def check_ending(path: Path) -> None:
    if path.suffix.lower() not in (".xlsx", ".csv"):
        raise OptionError(f"cannot tell the format of {path}: its name must end in .xlsx or .csv.")


def _cells(row: Row) -> list[Cell]:
    return [
        *(row.op, row.name, row.numel, int(row.abnormal), "; ".join(row.reasons)),
        *(getattr(side, key, None) for side in (row.reference, row.low) for key in _SIDE),
        *(row.ratio(key) for key in _RATIOS),
    ]


def as_csv(rows: Sequence[Row]) -> bytes:
    text = io.StringIO(newline="")
    writer = csv.writer(text)
    writer.writerow(("worker", *_COLUMNS))
    writer.writerows(map(_inert, (row.worker, *_cells(row))) for row in rows)
    return text.getvalue().encode(errors="replace")


def _inert(cell: Cell) -> Cell:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def as_workbook(rows: Sequence[Row], loss_scale: float) -> bytes:
    import xlsxwriter

    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        bold = book.add_format({"bold": True})
        red = book.add_format({"bg_color": "#FFC7CE", "font_color": "#9C0006"})
        yellow = book.add_format({"bg_color": "#FFEB9C"})
        for name, part in _sheets(rows):
            sheet = book.add_worksheet(name)
            sheet.write_row(0, 0, _COLUMNS, bold)
            sheet.set_column(0, len(_COLUMNS) - 1, 14)
            sheet.set_column(_COLUMNS.index("reason"), _COLUMNS.index("reason"), 44)
            sheet.freeze_panes(1, 2)
            sheet.autofilter(0, 0, len(part), len(_COLUMNS) - 1)
            for number, row in enumerate(part, 1):
                for column, (title, cell) in enumerate(zip(_COLUMNS, _cells(row), strict=True)):
                    style = red if _is_alarming(title, cell, row) else None
                    if title.endswith("_ratio") and _is_odd(cell, loss_scale):
                        style = yellow
                    _put(sheet, number, column, cell, style)
    return content.getvalue()


def _sheets(rows: Sequence[Row]) -> Iterator[tuple[str, list[Row]]]:
    taken: set[str] = set()
    for worker, group in itertools.groupby(rows, key=lambda row: row.worker):
        while part := list(itertools.islice(group, _SHEET_ROWS)):
            name = re.sub(r"[^\w.-]", "_", worker)[:31]
            if name.lower() in taken:
                name = f"{name[:24]} ({len(taken) + 1})"
            taken.add(name.lower())
            yield name, part


def _is_alarming(title: str, cell: Cell, row: Row) -> bool:
    if title.endswith(("num_inf", "num_nan")):
        return bool(cell)
    return row.abnormal and title in ("op_type", "tensor_name", "abnormal", "reason")


def _is_odd(ratio: Cell, loss_scale: float) -> bool:
    return isinstance(ratio, float) and not any(abs(ratio / s - 1) <= RTOL for s in (1, loss_scale))


def _put(sheet: Any, row: int, column: int, cell: Cell, style: object) -> None:
    if cell is None or cell == "":
        sheet.write_blank(row, column, None, style)
    elif isinstance(cell, str) or not math.isfinite(cell):
        sheet.write_string(row, column, str(cell), style)
    else:
        sheet.write_number(row, column, cell, style)
