"""Text in CSV files."""


def as_text(cell: str) -> str:
    """Keep a cell on one line, and stop spreadsheets from reading it as a formula."""
    cell = " ".join(cell.split())
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell
