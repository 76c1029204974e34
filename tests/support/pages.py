"""What the tests ask of any page."""

import html
import os
import re
from pathlib import Path

PHONE = {"width": 320, "height": 640}
MARKUP = '<img src=x onerror="document.title=1"></td><script>document.title=1</script>'


def words_of(markup):
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", markup, flags=re.DOTALL)).split())


def keep_a_picture(page, name):
    """Set SCREENSHOTS to a folder."""
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def assert_it_fits_a_phone(page, name):
    before = page.viewport_size
    keep_a_picture(page, name)
    page.set_viewport_size(PHONE)
    keep_a_picture(page, f"{name}-phone")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    widths = page.evaluate(
        "[...document.querySelectorAll('td')].map(cell => [cell.innerText.length, cell.offsetWidth])"
    )
    assert all(width > PHONE["width"] / 2 for characters, width in widths if characters > 80 and width)
    page.set_viewport_size(before)
