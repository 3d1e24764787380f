"""Writing a study's tables, figures and page, from the structured files of its runs."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.notes import Note
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.runs.report import data_uri, render_page
from fedml_filterfl.studies import tables
from fedml_filterfl.studies.figures import draw
from fedml_filterfl.studies.results import Group

MARKER = ".filterfl-report"
"""Lists the files of the last report, which are the only ones that the next may replace."""


def print_table(groups: Sequence[Group]) -> None:
    """Show the table in the terminal. It is never squeezed: a cut number would mislead."""
    table = tables.tabulate(groups)
    columns = (
        Column(title, justify="left" if index < table.labels else "right")
        for index, title in enumerate(table.header)
    )
    shown = RichTable(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in table.rows:
        shown.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False, width=1000)
    console.print(shown)
    console.print(*table.notes, sep="\n", soft_wrap=True)


def write_report(groups: Sequence[Group], title: str, out: Path) -> Path:
    """Write every table and figure into ``out``; return the page's path."""
    marker = out / MARKER
    if out.exists() and not marker.is_file() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} holds something other than a report; choose another with --out")
    table = tables.tabulate(groups)
    contents: dict[str, str | bytes] = {
        "table.md": tables.markdown(table),
        "table.tex": tables.latex(table),
        "table.csv": tables.spreadsheet(groups),
    }
    figures = []
    # Journals refuse Type 3 fonts.
    with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for drawing in draw(groups):
            images = {extension: io.BytesIO() for extension in ("png", "pdf")}
            for extension, image in images.items():
                drawing.figure.savefig(image, format=extension, dpi=150)
                drawing.figure.set_layout_engine("none")  # one layout serves both formats
                contents[f"{drawing.name}.{extension}"] = image.getvalue()
            width = round(96 * drawing.figure.get_figwidth())
            figures.append((drawing.caption, data_uri("image/png", images["png"]), width))
    if any("missing from font" in str(warning.message) for warning in heard):
        warnings.warn(
            "the figures' font lacks some characters of the labels, and shows them as boxes. "
            "The tables have them.",
            Note,
            2,
        )
    contents["index.html"] = render_page(
        "studies/study.html", title=title, table=table, figures=figures
    )
    try:
        out.mkdir(parents=True, exist_ok=True)
        earlier = marker.read_text().split() if marker.is_file() else []
        for name in set(earlier) - contents.keys():
            (out / Path(name).name).unlink(missing_ok=True)
        for name, content in {MARKER: "\n".join(contents), **contents}.items():
            RunFolder(out).write(name, content)
    except OSError as error:
        raise InputError(f"cannot write the report: {error}") from error
    return out / "index.html"
