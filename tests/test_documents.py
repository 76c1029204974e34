"""PDFs and web pages as rows of text."""

import json
import socket
from collections import Counter

import psutil
import pytest

import raybatch
from raybatch import storage
from raybatch.inputs import documents, parsers, source
from raybatch.inputs.files import ParserSettings
from raybatch.inputs.listing import ReadOptions
from raybatch.inputs.parsers import Document
from tests.support.documents import encrypted_pdf, pdf, scanned_pdf, start_a_faulty_parser
from tests.support.helpers import picture, read_rows


def folder_of(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def names_in(folder, **options):
    return [file.name for file in source.files_of(str(folder), options=ReadOptions(**options))]


def text_of(name, data):
    found = parsers.parse(Document(name, data))
    return found.text or found.error


MIXED = {
    "a/manual.PDF": pdf(["First page,", "two lines."], ["第二页"]),
    "locked.pdf": encrypted_pdf(),
    "notes.md": "# Notes",
    "page.html": "<h1>Title</h1><p>Body",
    "plain.txt": "Plain",
}


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_a_folder_of_documents_needs_no_flag(echo_session, tmp_path, output):
    echo_session[1].run(folder_of(tmp_path / "in", MIXED), tmp_path / output, prompt="{{ text }}")
    assert [(row["name"], row["folder"], row["response"], row["error"]) for row in read_rows(tmp_path / output)] == [
        ("a/manual.PDF", "a", "echo: First page,\ntwo lines.\n\n第二页", None),
        ("locked.pdf", "", None, "locked.pdf is encrypted. Save a copy without the password."),
        ("notes.md", "", "echo: # Notes", None),
        ("page.html", "", "echo: # Title\n\nBody", None),
        ("plain.txt", "", "echo: Plain", None),
    ]
    assert "parser" not in json.loads(next(tmp_path.rglob("plan.json")).read_text())["input"]["files"][0]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.pdf", scanned_pdf(), "is scanned: 1 of its 1 pages"),
        ("a.pdf", pdf(["Cover"], None, None), "is scanned: 2 of its 3 pages"),
        ("a.pdf", encrypted_pdf(), "is encrypted"),
        ("a.pdf", pdf(["text"])[:150], "is damaged"),
        ("a.pdf", b"", "is damaged"),
        ("a.pdf", b"<html>404 Not Found</html>", "is damaged, or is no PDF"),
        ("a.pdf", pdf([]), "has no text"),
        ("a.pdf", pdf(*[[]] * 10_001), "has 10,001 pages, and the limit is 10,000"),
        ("a.html", b"<script>document.write('text')</script>", "has no text"),
        ("a.html", b" " * (parsers.MAX_HTML_BYTES + 1), "is larger than the limit of 32 MiB"),
        ("a.html", b"<div>" * 20_000 + b"text", "is nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_document_without_a_text_says_why(name, data, cause):
    found = parsers.parse(Document(name, data))
    assert found.text is None and found.error.startswith(cause)


def test_a_few_scanned_pages_get_a_warning(tmp_path, caplog):
    files = source.files_of(str(folder_of(tmp_path, {"cover.pdf": pdf(None, ["One"], ["Two"])})))
    assert [item.row["text"] for item in source.rows_of(source.scan(files, ()))] == ["One\n\nTwo"]
    assert "cover.pdf has only an image on 1 of its 3 pages, such as page 1." in caplog.text


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ('<meta charset="gb2312"><p>朱镕基'.encode("gbk"), "朱镕基"),
        ('<meta charset="iso-8859-1"><p>“5 €”'.encode("cp1252"), "“5 €”"),
        ("<p>Grüße aus Köln".encode("cp1252"), "Grüße aus Köln"),
        ("<p>مرحبا".encode("utf-16"), "مرحبا"),
        (b"<title>Title</title><style>p {}</style>First <a href='/far'>link</a><img src=x>", "Title\n\nFirst link"),
        (b"<table><tr><td>a<td>b<tr><td>1<td>2</table>", "| a | b |\n| --- | --- |\n| 1 | 2 |"),
        (b"<ul><li>snake_case<li>2 * 3</ul></html>After", "* snake_case\n* 2 * 3\nAfter"),
        (b"Before <img src='data:" + b"A" * (12 << 20) + b"'> after", "Before  after"),
    ],
    ids=range(8),
)
def test_a_web_page_gives_what_it_shows(html, text):
    assert text_of("page.html", html) == text


@pytest.mark.slow
def test_a_pdf_that_a_browser_has_printed_keeps_its_columns_ligatures_and_arabic(browser):
    arabic = "اللغة العربية هي أكثر اللغات السامية"
    english = "The office is fine and the traffic flows, which is difficult and efficient."
    page = browser.new_page()
    page.set_content(
        f"""<body style="font-family: 'DejaVu Sans'"><p>{english}</p><p dir="rtl">{arabic}</p>
        <div style="columns: 2"><div>Left one<br>Left two</div><div>Right one<br>Right two</div></div>
        <table><tr><td>Oslo</td><td>12</td></tr><tr><td>Lima</td><td>7</td></tr></table>"""
    )
    wanted = f"{english} {arabic} Left one Left two Right one Right two Oslo 12 Lima 7"
    assert text_of("printed.pdf", page.pdf()).split() == wanted.split()


def test_reading_a_document_fetches_nothing_and_runs_nothing(tmp_path):
    (secret := tmp_path / "secret.txt").write_text("hunter2")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        html = f"""<?xml version="1.0"?><!DOCTYPE html SYSTEM "{url}" [<!ENTITY s SYSTEM "{secret.as_uri()}">]>
            <link rel="stylesheet" href="{url}"><script src="{url}"></script><iframe src="{secret.as_uri()}"></iframe>
            <img src="{url}"><p>Shown &s;</p><script>document.write("ran")</script>"""
        action = f"/OpenAction << /S /JavaScript /JS (app.launchURL('{url}')) /Next << /S /URI /URI ({url}) >> >>"
        files = {"page.xhtml": html, "active.pdf": pdf(["Shown"], catalog=action.encode())}
        found = source.scan(source.files_of(str(folder_of(tmp_path / "in", files))), ())
        texts = [item.row["text"] for item in source.rows_of(found)]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert all("Shown" in text and "hunter2" not in text and "ran" not in text for text in texts)


def test_a_parser_that_crashes_or_hangs_costs_only_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(parsers, "start", start_a_faulty_parser)
    monkeypatch.setattr(documents, "MAX_BYTES", 2000)
    names = ["1.pdf", "2 crash.pdf", "3.pdf", "4 hang.pdf", "5.pdf"]
    files = {name: pdf([name]) for name in names} | {"6.pdf": b" " * 2001, "7.pdf": pdf(["7.pdf"])}
    found = source.scan(source.files_of(str(folder_of(tmp_path, files))), ())
    for file in found.files:
        file.parser = ParserSettings(timeout=3)
    before = psutil.Process().children()
    rows = [item.row["text"] or item.error for item in source.rows_of(found)]
    assert rows[::2] == ["1.pdf", "3.pdf", "5.pdf", "7.pdf"]
    assert "2 crash.pdf cannot be read" in rows[1] and "SIGSEGV" in rows[1] and "timed out after 3 s" in rows[3]
    assert "6.pdf is larger than the limit" in rows[5] and not set(psutil.Process().children()) - set(before)


def test_which_files_of_a_folder_are_documents(tmp_path):
    saved = {"page.html": "a", "page_files/logo.png": picture("red"), "page_files/site.css": "b", "notes.md": "c"}
    folder = folder_of(tmp_path / "saved", saved)
    with pytest.raises(raybatch.Refused, match=r"--input-format image or --input-format documents, or with a glob"):
        names_in(folder)
    assert names_in(folder, input_format="documents") == ["notes.md", "page.html"]
    assert names_in(folder, input_format="text") == ["notes.md"]
    assert names_in(folder_of(tmp_path / "b", {"_a.pdf": "a", "b.pdf": "b", "README.md": "c"})) == ["_a.pdf", "b.pdf"]
    assert names_in(folder_of(tmp_path / "site", {"a.md": "a", "b.pdf": "b", "_build/a.html": "a"})) == [
        "a.md",
        "b.pdf",
    ]

    folder = folder_of(tmp_path / "unnamed", {"2401.00001": pdf(["Paper"]), "index": "<p>Page"})
    with pytest.raises(raybatch.Refused, match=r"It seems to be a PDF\. Give --input-format documents"):
        names_in(folder)
    found = source.scan(source.files_of(str(folder), options=ReadOptions("documents")), ())
    assert [item.row["text"] for item in source.rows_of(found)] == ["Paper", "Page"]


def test_text_still_gives_a_pages_source_and_an_earlier_releases_run_still_skips_it(tmp_path):
    [file] = source.files_of(str(folder_of(tmp_path, {"page.html": "<p>Raw"})), options=ReadOptions("text"))
    assert [item.row["text"] for item in source.rows_of(source.scan([file], ()))] == ["<p>Raw"]
    file.dialect.clear()
    assert names_in(folder_of(tmp_path, {"a.md": "a", "b.md": "b"}), resumed_files=lambda: [file]) == ["a.md", "b.md"]


def test_a_condition_on_names_parses_nothing_and_a_limit_and_a_plan_work(echo_session, tmp_path):
    folder = folder_of(tmp_path / "in", MIXED | {"z.pdf": pdf(["Last"])})
    echo_session[1].run(folder, output := tmp_path / "out.jsonl", where="name like '%z.pdf'", limit=1)
    assert [(row["name"], row["text"]) for row in read_rows(output)] == [("z.pdf", "Last")]
    forecast = raybatch.plan(folder, model="echo", endpoint=echo_session[0].url)
    assert (forecast.rows, forecast.rows_failing) == (6, 1) and "encrypted" in forecast.commonest_error


@pytest.mark.slow
def test_a_run_that_passes_over_documents_on_s3_three_times_parses_each_once(run, s3, faulty, tmp_path):
    for number in range(6):
        storage.replace(*storage.locate(f"{s3}/{number}.pdf"), pdf([f"Text {number}"]))
    calls = []
    faulty.fault = calls.append
    rows = run(s3, where="text != 'Text 0'", cache=str(tmp_path / "cache"))
    assert [row["response"] for row in rows] == [f"echo: Text {number}" for number in range(1, 6)]
    downloads = Counter(call.key for call in calls if call.kind == "GET" and call.key.endswith(".pdf"))
    assert list(downloads.values()) == [2] * 6  # for its hash, and for the parser
