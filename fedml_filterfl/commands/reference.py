"""Prints the config reference, docs/config.md, from the settings themselves."""

from fedml_filterfl.commands.catalogue import catalogue

HEADING = """\
# Config reference

This page is generated from the settings; `filterfl list` prints the same. A key of an attack or a
defense that the run does not use is accepted, and has no effect.
"""


def reference() -> str:
    """Return the page."""
    kinds = catalogue()
    lines = [HEADING]
    for kind in ("settings", "defenses", "attacks"):
        lines.append(f"## {kind.capitalize()}\n")
        for entry in kinds.pop(kind):
            lines.append(f"### `{entry.name}`\n\n{entry.about}\n")
            if entry.settings:
                lines.append("| Key | Default | Meaning |\n|---|---|---|")
                lines += [_row(f"`{k}`", f"`{value}`", about) for k, value, about in entry.settings]
                lines.append("")
    for kind, entries in kinds.items():
        lines.append(f"## {kind.capitalize()}\n\n| Name | Is |\n|---|---|")
        lines += [*(_row(f"`{entry.name}`", entry.about) for entry in entries), ""]
    return "\n".join(lines)


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(reference(), end="")
