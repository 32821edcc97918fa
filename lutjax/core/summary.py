"""Condenses a report into one screen, as text or as HTML."""

import collections
import html
import math
import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from lutjax.core.report import Entry, Report

MAX_LINE_COUNT, MAX_LINE_WIDTH = 40, 80
_MAX_HEADING_LINES, _MAX_NAMES_PER_ROW = 8, 3
# In a long report, layers with less of the time share one row.
_MIN_ROW_FRACTION = 0.005
_COLUMN_WIDTHS = {"time": 8, "speed-up": 9, "memory": 9, "error": 6}
_NAME_WIDTH = MAX_LINE_WIDTH - sum(_COLUMN_WIDTHS.values()) - 2
_NO_MATCH_MESSAGE = (
    "No layer matched a rule, so the function runs unchanged.",
    "- Lookup needs ids, 8-bit pixels or flags that go into a convolution or a Dense layer.",
    "- SplitStrides needs a convolution, a pooling, one of their gradients, or a large Dense layer "
    "with few rows. Without kernels, the convolution must be transposed, upsampled or grouped.",
    "- PruneHead needs a product with a weight matrix that no other layer follows.",
    "- SkipZeros needs a convolution.",
    "- split_strides reports once it has been called.",
)
_CSS = """<style>
.lutjax td, .lutjax th {padding: 0.2em 0.6em; text-align: right; vertical-align: top}
.lutjax td:not(:last-child) {white-space: nowrap}
.lutjax td:last-child, .lutjax th:last-child {text-align: left !important}
.lutjax td[colspan] {padding-top: 0.7em; max-width: 48em; border-bottom: 1px solid #8888}
</style>"""


class _Row(NamedTuple):
    """`cells` are the values of `_COLUMN_WIDTHS`, and `fraction` is that of the function's time."""

    cells: Sequence[str]
    names: Sequence[str]
    omitted_name_count: int
    fraction: float


class _Table(NamedTuple):
    """Rows by heading, which is a rule with its decision and reason."""

    sections: Sequence[tuple[str, Sequence[_Row]]]
    omitted_entry_count: int


def format_bytes(byte_count: float) -> str:
    for unit, size, minimum in (("GB", 1e9, 0.9999), ("MB", 1e6, 0.1), ("kB", 1e3, 1)):
        if byte_count >= minimum * size:
            return f"{byte_count / size:,.1f} {unit}"
    return f"{byte_count:.0f} B"


def format_speedup(speedup: float) -> str:
    """Rounds down, so that a speedup below a threshold never reads as that threshold."""
    digits = 2 if speedup < 10 else 1
    return f"{math.floor(round(speedup * 10**digits, 6)) / 10**digits:.{digits}f}x"


def _format_seconds(seconds: float) -> str:
    if seconds < 1e-4:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def format_text(report: "Report") -> str:
    """Returns at most `MAX_LINE_COUNT` lines of at most `MAX_LINE_WIDTH` characters."""
    if not report:
        return "\n".join(line for text in _NO_MATCH_MESSAGE for line in _wrap_text(text))
    return "\n".join(_format_lines(report, _select_table(report)))


def format_html(report: "Report") -> str:
    """Returns what `format_text` does, with whole names, and a bar for each fraction of time."""
    if not report:
        return "".join(f"<p>{text}</p>" for text in _NO_MATCH_MESSAGE)
    table = _select_table(report)
    rows = ["".join(f"<th>{name}</th>" for name in (*_COLUMN_WIDTHS, "layer"))]
    for heading, section in table.sections:
        decision, _, reason = html.escape(heading).partition(": ")
        rows.append(f'<td colspan="{len(_COLUMN_WIDTHS) + 1}"><b>{decision}</b>: {reason}</td>')
        for row in section:
            first, *others = map(html.escape, row.names)
            names = "<br>".join([first + _format_name_suffix(row), *others])
            bar = f"background: linear-gradient(to right, #4a90d955 {row.fraction:.1%}, #0000 0)"
            cells = "".join(f"<td>{html.escape(cell)}</td>" for cell in row.cells)
            rows.append(f'{cells}<td style="{bar}">{names}</td>')
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    footer = "".join(f"<p>{line}</p>" for line in _format_footer(table))
    # Jupyter would otherwise typeset text between dollar signs in a name as mathematics.
    return (
        f'{_CSS}<div class="lutjax tex2jax_ignore mathjax_ignore">'
        f"<p><b>{_format_headline(report)}</b></p><table>{body}</table>{footer}</div>"
    )


def _format_headline(report: "Report") -> str:
    memory = f"{format_bytes(report.bytes)} of memory added" if report.bytes else "no memory added"
    if not any(entry.applied for entry in report):
        return "No faster: no layer is rewritten, so the original runs, with no memory added."
    if report.speedup is None or report.seconds is None:
        return f"The whole function was not timed; {memory}."
    before, after = map(_format_seconds, (report.seconds, report.seconds / report.speedup))
    return f"{format_speedup(report.speedup)} as fast as jax.jit ({before} to {after}); {memory}."


def _format_footer(table: _Table) -> list[str]:
    count = table.omitted_entry_count
    return [f"{count} more entries have other reasons; list(report) has all."] if count else []


def _format_lines(report: "Report", table: _Table) -> list[str]:
    def join_cells(cells: Iterable[str], name: str) -> str:
        return "".join(map(str.rjust, cells, _COLUMN_WIDTHS.values())) + f"  {name}"

    lines = [_format_headline(report), "", join_cells(_COLUMN_WIDTHS, "layer")]
    for heading, rows in table.sections:
        lines += _wrap_text(heading)
        for row in rows:
            suffix = _format_name_suffix(row)
            first = _shorten_name(row.names[0], _NAME_WIDTH - len(suffix))
            lines.append(join_cells(row.cells, first + suffix))
            others = (_shorten_name(name, _NAME_WIDTH) for name in row.names[1:])
            lines += (join_cells([""] * len(row.cells), name) for name in others)
    return lines + _format_footer(table)


def _wrap_text(text: str) -> list[str]:
    return textwrap.wrap(
        text,
        MAX_LINE_WIDTH,
        subsequent_indent="  ",
        break_on_hyphens=False,
        max_lines=_MAX_HEADING_LINES,
    )


def _shorten_name(name: str, width: int) -> str:
    name = "".join(character if character.isprintable() else " " for character in name)
    # The end of a path is what distinguishes it from the others.
    return name if len(name) <= width else f"...{name[3 - width :]}"


def _format_name_suffix(row: _Row) -> str:
    return f" and {row.omitted_name_count} more" if row.omitted_name_count else ""


def _select_table(report: "Report") -> _Table:
    """Returns the most detailed table that fits."""
    tables = (table for table in _list_tables(report) if len(table.sections) < MAX_LINE_COUNT)
    return next(x for x in tables if len(_format_lines(report, x)) <= MAX_LINE_COUNT)


def _list_tables(report: "Report") -> Iterator[_Table]:
    """Yields tables of decreasing length, in which the layers that take most time come first."""
    # Equal layers share a timing, as do layers that are timed together.
    groups = _group_entries(report, lambda e: (_get_heading(e), e.seconds, e.speedup or id(e)))
    groups.sort(key=lambda group: (-_sum_seconds(group), not group[0].applied))
    total_seconds = _get_total_seconds(report)

    def build_sections(group_count: int, max_names: int) -> list[tuple[str, list[_Row]]]:
        others = [entry for group in groups[group_count:] for entry in group]
        sections = collections.defaultdict(list)
        for group in (*groups[:group_count], *_group_entries(others, _get_heading)):
            sections[_get_heading(group[0])].append(_build_row(group, total_seconds, max_names))
        return list(sections.items())

    yield _Table(build_sections(len(groups), _MAX_NAMES_PER_ROW), 0)
    min_seconds = _MIN_ROW_FRACTION * (total_seconds or 0)
    notable_count = sum(_sum_seconds(group) >= min_seconds for group in groups)
    for group_count in reversed(range(min(notable_count, MAX_LINE_COUNT) + 1)):
        yield _Table(sections := build_sections(group_count, 1), 0)
    for section_count in reversed(range(min(len(sections), MAX_LINE_COUNT))):
        omitted = dict(sections[section_count:])
        yield _Table(sections[:section_count], sum(_get_heading(e) in omitted for e in report))


def _get_heading(entry: "Entry") -> str:
    return (
        f"{entry.rule}, {'applied' if entry.applied else 'not applied'}: {_split_reason(entry)[1]}"
    )


def _split_reason(entry: "Entry") -> tuple[str, str]:
    """Separates the layer's kind and shape, with which a reason of `split_strides` starts."""
    description, _, reason = entry.reason.partition(": ")
    has_description = description.startswith(f"{entry.details.get('kind')} of ")
    return (description, reason) if has_description else ("", entry.reason)


def _group_entries(
    entries: Iterable["Entry"], get_key: Callable[["Entry"], Hashable]
) -> list[list["Entry"]]:
    groups = collections.defaultdict(list)
    for entry in entries:
        groups[get_key(entry)].append(entry)
    return list(groups.values())


def _sum_seconds(entries: Iterable["Entry"]) -> float:
    return sum(entry.seconds or 0 for entry in entries)


def _get_total_seconds(report: "Report") -> float | None:
    """Returns the time that counts as 100%. Layers that are timed alone may exceed the whole."""
    # Several rules may have timed one layer.
    layer_seconds = (
        max(map(_sum_seconds, _group_entries(entries, lambda entry: entry.rule)))
        for entries in _group_entries(report, lambda entry: entry.layer)
    )
    return report.seconds and max(report.seconds, sum(layer_seconds))


def _build_row(entries: Sequence["Entry"], total_seconds: float | None, max_names: int) -> _Row:
    seconds = _sum_seconds(entries)
    fraction = seconds / total_seconds if total_seconds else 0
    percentage = f"{fraction:.1%}" if fraction >= 0.001 else "<0.1%"
    time = percentage if total_seconds else _format_seconds(seconds)
    speedup = entries[0].speedup
    if any(entry.speedup != speedup for entry in entries):
        rewritten = [e.seconds / e.speedup for e in entries if e.seconds and e.speedup]
        speedup = seconds / sum(rewritten) if len(rewritten) == len(entries) else None
    byte_count = sum(entry.bytes for entry in entries if entry.applied)
    errors = [entry.error for entry in entries if entry.error is not None]
    cells = (
        time if seconds else "",
        "" if speedup is None else format_speedup(speedup),
        format_bytes(byte_count) if byte_count else "",
        f"{max(errors):.0e}".removesuffix("e+00") if errors else "",
    )
    names = [entry.layer for entry in entries[: max_names if len(entries) <= max_names else 1]]
    omitted_name_count = len(entries) - len(names)
    if description := _split_reason(entries[0])[0]:
        names.append(f"  {description}")
    return _Row(cells, names, omitted_name_count, fraction)
