"""Tests that the page of `raybatch compare` shows whatever differs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raybatch
from raybatch.evaluation.html_pages import mark_differences
from raybatch.excerpts import shorten_around_difference
from tests.support.helpers import write_jsonl
from tests.support.pages import MARKUP, assert_it_fits_a_phone

LONG = "Much the same. " * 700
PAIRS = {
    "late": (f"{LONG}yes{LONG}", f"{LONG}no{LONG}"),
    "longer": (LONG, f"{LONG}More"),
    "space": ("a b", "a  b"),
    "ending": ("a", "a\n"),
    "tab": ("a\tb", "a b"),
    "line ends": ("a\r\nb", "a\nb"),
    "no break": ("a b", "a\u00a0b"),
    "no width": ("ab", "a\u200bb"),
    "nul": ("ab", "a\0b"),
    "accent": ("café", "cafe\u0301"),
    "blank": ("", " "),
    "null": (None, ""),
    "arabic": ("مرحبا بالعالم!", "مرحبا يا صديقي!"),
    "hebrew": ("שלום עולם.", "Hello, עולם."),
    "markup": ("x" * 300, MARKUP),
}


@pytest.fixture
def outputs(tmp_path):
    rows = [[{"id": name, "response": pair[side]} for name, pair in PAIRS.items()] for side in (0, 1)]
    return [write_jsonl(tmp_path / f"{'a long name ' * 9}{side}.jsonl", each) for side, each in enumerate(rows)]


@pytest.mark.slow
def test_in_a_browser_each_difference_shows_in_the_texts_own_direction(outputs, tmp_path, browser):
    raybatch.compare(*outputs, html=tmp_path / "page.html")
    page = browser.new_page()
    page.goto((tmp_path / "page.html").as_uri())
    cells = {name: page.locator(f'tr:has(> td:first-child :text-is("{name}")) > [data-head]') for name in PAIRS}
    seen = {name: [" ".join(text.split()) for text in each.all_inner_texts()] for name, each in cells.items()}
    assert all(a != b for a, b in seen.values()), seen
    assert seen["space"] == ["a b", "a ·b"] and seen["no width"] == ["ab", "a⟨U+200B⟩b"]
    assert seen["null"] == ["no answer", "empty"] and seen["markup"][1] == MARKUP
    assert cells["late"].locator("mark").all_inner_texts() == ["yesMuch", "noMuch"]
    assert cells["late"].locator(".cut").all_inner_texts() == ["[… 9,834 characters cut …]"] * 4
    directions = "each => each.map(text => getComputedStyle(text).direction)"
    assert cells["arabic"].locator(".text").evaluate_all(directions) == ["rtl", "rtl"]
    assert cells["hebrew"].locator(".text").evaluate_all(directions) == ["rtl", "ltr"]
    assert_it_fits_a_phone(page, "comparison")


def test_the_examples_of_long_answers_differ_too(outputs):
    examples = raybatch.compare(*outputs).examples
    assert len(examples) == len(PAIRS) and all(row["answer_a"] != row["answer_b"] for row in examples)


def test_settings_that_differ_late_differ_in_the_terminal_and_on_the_page():
    found = raybatch.Comparison("a", "b", 1, 0, 0, 0, {"prompt": [f"{LONG}Be brief", f"{LONG}Be kind"]})
    assert "Be brief" in str(found) and "Be kind" in str(found) and len(str(found)) < 400
    assert "<mark>brief</mark>" in found._repr_html_()


@settings(max_examples=300)
@given(*[st.text("ab \n\t\u200b\u00a0", max_size=150)] * 4)
def test_texts_that_differ_never_look_the_same(start, first, second, end):
    a, b = start + first + end, start + second + end
    shown = [
        " ".join("".join(text for text, _ in side).split())
        for side in mark_differences(*shorten_around_difference(a, b, 60))
    ]
    assert (shown[0] == shown[1]) == (a == b)
