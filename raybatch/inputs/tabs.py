"""Whether the quotes in a tab-separated file enclose its cells, or are part of their text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator

_ENCLOSED = re.compile(r'"(?:[^"]++|"")*+"')


def has_quoting(
    as_plain: Iterable[list[str]], as_quoted: Iterator[list[str]], width: int, by_default: bool, is_header_quoted: bool
) -> bool | None:
    """Takes the rows as each reading gives them. None where the file does not show which is right."""
    plain = _signs(as_plain, width)
    if not plain["starts with a quote"]:
        return by_default or is_header_quoted
    is_shown = is_header_quoted or plain["doubled"] > 0
    try:
        quoted = _signs(as_quoted, width)
    except csv.Error:
        return None if plain["ragged"] and (is_shown or by_default) else False
    if quoted["ragged"] != plain["ragged"]:
        return quoted["ragged"] < plain["ragged"]
    if quoted["rows"] != plain["rows"]:  # each reading gives a whole table, and not the same one
        return True if is_header_quoted else None if is_shown or by_default or width == 1 else False
    if is_shown or by_default:
        return True
    # Excel quotes a cell for its comma, and some tools quote every text. Neither leaves a quote bare.
    may_be = plain["comma"] or plain["starts with a quote"] >= plain["rows"] > 1
    return None if may_be and not plain["bare"] else False


def _signs(rows: Iterable[list[str]], width: int) -> Counter[str]:
    signs: Counter[str] = Counter()
    for cells in rows:
        if any(cell.strip() for cell in cells):
            signs["rows"] += any(cell.strip() not in ("", '""') for cell in cells)
            signs["ragged"] += len(cells) < width or any(cell.strip() for cell in cells[width:])
            for cell in (each for each in cells if '"' in each):
                signs["starts with a quote"] += cell.startswith('"')
                is_enclosed = bool(_ENCLOSED.fullmatch(cell))
                signs["bare"] += not is_enclosed
                signs["doubled"] += is_enclosed and ('""' in cell[1:-1] or cell == '""')
                signs["comma"] += is_enclosed and "," in cell
    return signs
