"""Keeping a name that looks like a formula as text in CSV and TSV.

Quotes do not stop a spreadsheet from running a cell that begins with = + - or @. A leading apostrophe does.
"""

import re

_NUMBER = rb"[-+](?:inf|nan|[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?)"
# ClickHouse quotes all text in CSV, and no number.
_CSV_TEXT = re.compile(rb'"[^"]*(?:""[^"]*)*"')
_CSV_FORMULA = re.compile(rb'"(?!' + _NUMBER + rb'"\Z)(?:[\t\r\n]| *[-=+@])')
# A spreadsheet would take a leading quote off a cell of TSV.
_TSV_FORMULA = re.compile(rb"(?<![^\t\n])(?!" + _NUMBER + rb'[\t\r\n])(?=[ "]*[-=+@])')


def defused(output: bytes, output_format: str) -> tuple[bytes, int]:
    """The output with such cells marked as text, and their number. Other formats are left alone."""
    name = output_format.lower()
    if name.startswith(("tsv", "tabseparated", "raw")) and name != "rawblob":
        return _TSV_FORMULA.subn(b"'", output)
    if not name.startswith("csv"):
        return output, 0
    marked = _CSV_TEXT.sub(
        lambda cell: b"\"'" + cell[0][1:] if _CSV_FORMULA.match(cell[0]) else cell[0], output
    )
    return marked, len(marked) - len(output)
