"""Puts the promise of a run with `agreement` into words, for its summary and its report."""

from raybatch.datatypes import Row
from raybatch.excerpts import shorten
from raybatch.runtime.progress import format_cost

_SHOWN_LABELS = 20


def describe_agreement(promise: Row, good_rows: int, rows_from_proxy: int) -> list[str]:
    """Return what was promised, and what each side has answered."""
    if promise["reason"]:
        return [f"The model answers every row, because {promise['reason']}."]
    cost = "" if promise["proxy_cost"] is None else f", which cost {format_cost(promise['proxy_cost'])}"
    return [
        f"At least {100 * promise['target']:g}% of all rows get the model's label, "
        f"with a confidence of {100 * promise['confidence']:g}%.",
        f"The model answered {good_rows - rows_from_proxy:,} rows and the proxy {rows_from_proxy:,}. "
        f"The proxy took {promise['proxy_seconds']:,.0f} s{cost}.",
    ]


def label_estimates(promise: Row) -> list[tuple[str, str, str, int]]:
    """Return each label with its agreement, the interval and its rows in the sample. The least certain come first."""
    estimates = []
    for label, each in sorted(promise["by_label"].items(), key=lambda pair: pair[1]["confidence_interval"]):
        low, high = each["confidence_interval"]
        estimate = "unknown" if each["agreement"] is None else f"{each['agreement']:.1%}"
        estimates.append((label, estimate, f"{low:.1%} to {high:.1%}", each["sample_rows"]))
    return estimates


def lowest_labels(promise: Row) -> list[str]:
    """Return the summary's lines on the labels whose agreement may be lowest."""
    estimates = label_estimates(promise)
    lines = [
        f"{estimate:>9}  {interval:<17} {shorten(repr(label), 60)}"
        for label, estimate, interval, _ in estimates[:_SHOWN_LABELS]
    ]
    if others := len(estimates[_SHOWN_LABELS:]):
        lines.append(f"  and {others:,} more, which status shows with --json or --html")
    return ["The estimated agreement for each of the model's labels, with its 95% interval:", *lines] if lines else []
