"""Terminal output: text, tables and progress. Markup is off, so users' names are shown verbatim."""

import re
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, override

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

console = Console(markup=False, highlight=False, emoji=False)

# Without a terminal, progress lines are at least this far apart.
PROGRESS_LINE_INTERVAL_SECONDS = 30.0
# The optional field of a progress task that holds free text, such as the current loss.
_STATUS_FIELD = "status"
_SPEED_WINDOW_SECONDS = 600.0
_COLUMN_GAP = 3
_MAX_KEY_WIDTH_FRACTION = 0.4
_NUMERIC_CELL = re.compile(r"n/a|[-\d.,%*± ]*( s)?")


def format_percent(fraction: float | None, digits: int = 1) -> str:
    """Format `fraction` as a percentage with `digits` decimals, or as `n/a` if it was not measured."""
    return "n/a" if fraction is None else f"{100 * fraction:.{digits}f}%"


def print_paragraph(text: str) -> None:
    """Print `text` wrapped between words on a terminal, and as one line elsewhere."""
    console.print(text, soft_wrap=not console.is_terminal)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], key_column_count: int = 1) -> None:
    """Print a table without truncating any cell.

    A table that is wider than the terminal is split into several, each of which repeats the first `key_column_count`
    columns, or a row number if those are too wide. A log file gets one table at its full width.
    """
    columns = [[str(cell) for cell in column] for column in zip(header, *rows, strict=True)]
    if not console.is_terminal:
        console.print(_build_table(columns, _measure_width(columns)), crop=False)
        return
    for index, group in enumerate(_split_columns(columns, key_column_count, console.width)):
        if index > 0:
            console.print()
        console.print(_build_table(group))


def _measure_width(columns: Sequence[list[str]]) -> int:
    return sum(max(map(cell_len, column)) for column in columns) + _COLUMN_GAP * (len(columns) - 1)


def _split_columns(columns: list[list[str]], key_column_count: int, max_width: int) -> list[list[list[str]]]:
    """Group `columns` into tables of at most `max_width`. Each has the key columns and at least one other."""
    if _measure_width(columns) <= max_width:
        return [columns]
    key_columns = columns[:key_column_count]
    value_columns = columns[key_column_count:]
    if _measure_width(key_columns) > _MAX_KEY_WIDTH_FRACTION * max_width:
        key_columns = [["#", *map(str, range(1, len(columns[0])))]]
        value_columns = columns
    groups = [list(key_columns)]
    for column in value_columns:
        has_values = len(groups[-1]) > len(key_columns)
        if has_values and _measure_width([*groups[-1], column]) > max_width:
            groups.append(list(key_columns))
        groups[-1].append(column)
    return groups


def _build_table(columns: Sequence[list[str]], width: int | None = None) -> Table:
    """Build a table from `columns`, each of which starts with its header. Numbers are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, width=width)
    for name, *cells in columns:
        is_numeric = all(_NUMERIC_CELL.fullmatch(cell) for cell in cells)
        table.add_column(name, justify="right" if is_numeric else "left", overflow="fold")
    for row in zip(*(column[1:] for column in columns), strict=True):
        table.add_row(*row)
    return table


def create_progress_bar(enabled: bool = True) -> Progress:
    """Return a progress display: a live bar on a terminal, and elsewhere an occasional line for a long stage."""
    if enabled and not console.is_terminal:
        return _LineProgress()
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(16),
        TimeRemainingColumn(compact=True),
        _StatusColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not enabled,
    )


class _StatusColumn(ProgressColumn):
    @override
    def render(self, task: Task) -> Text:
        return Text(task.fields.get(_STATUS_FIELD, ""), no_wrap=True, overflow="ellipsis")


class _LineProgress(Progress):
    """Prints a line when a task is updated, unless it started or printed one in the last interval."""

    def __init__(self) -> None:
        # With `auto_refresh`, `track` would leave the updates to a thread that runs only beside a live display.
        super().__init__(console=console, auto_refresh=False, speed_estimate_period=_SPEED_WINDOW_SECONDS, disable=True)
        self._last_line_time = self.get_time()

    @override
    def update(self, task_id: TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        self._print_line_if_due(task_id)

    @override
    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        super().advance(task_id, advance)
        self._print_line_if_due(task_id)

    def _print_line_if_due(self, task_id: TaskID) -> None:
        task = next(task for task in self.tasks if task.id == task_id)
        current_time = self.get_time()
        quiet_seconds = current_time - max(self._last_line_time, task.start_time or 0.0)
        if quiet_seconds >= PROGRESS_LINE_INTERVAL_SECONDS and not task.finished:
            console.print(_format_progress_line(task), soft_wrap=True)
            self._last_line_time = current_time


def _format_progress_line(task: Task) -> str:
    status = task.fields.get(_STATUS_FIELD)
    title = f"{task.description} ({status})" if status else task.description
    fields = [f"{int(task.percentage)}% done" if task.total else f"{task.completed:,.0f} done"]
    fields.append(f"{timedelta(seconds=round(task.elapsed or 0))} elapsed")
    if task.time_remaining:
        fields.append(f"about {timedelta(seconds=round(task.time_remaining))} remaining")
    return f"{title}: {', '.join(fields)}"
