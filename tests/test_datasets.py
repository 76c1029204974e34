"""Hugging Face datasets, Arrow files, splits and text folders as rows. No Ray here."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from raybatch import Refused
from raybatch.errors import NoRows, RowError, suggest
from raybatch.inputs import source
from raybatch.inputs.listing import ReadOptions
from raybatch.job.fields import Job
from raybatch.remote.submission import _add_input
from raybatch.request import images, messages
from tests.support import formats
from tests.support.helpers import picture, write_jsonl
from tests.support.hub import Hub
from tests.test_resume import planned

ROWS = [{"id": index, "text": f"row {index}"} for index in range(6)]
JOB = {"model": "echo", "endpoint": "http://127.0.0.1:9/v1"}


def read(path, **reading):
    scanned = source.scan(source.files_of(str(path), options=ReadOptions(**reading)), ["text"])
    return [item.error or item.row for item in source.rows_of(scanned)]


def test_a_saved_dataset_has_its_splits_and_nothing_that_was_cached_beside_it(tmp_path):
    import datasets

    path = formats.saved_dataset(tmp_path, ROWS)["input"]
    datasets.load_from_disk(path).map(lambda row: {"text": "changed"})
    assert list(path.glob("test/cache-*.arrow"))
    assert read(path) == [ROWS[0] | {"split": "train"}, *(row | {"split": "test"} for row in ROWS)]
    assert read(path, split="Test") == read(path / "test") == ROWS
    with pytest.raises(Refused, match=r"the splits of .* are train, test\.$"):
        read(path, split="validation")
    (path / "test/data-00001-of-00003.arrow").unlink()
    with pytest.raises(Refused, match=r"lists .*data-00001-of-00003.arrow, which is missing"):
        read(path)


def test_class_labels_json_and_images_keep_their_meaning(tmp_path, caplog):
    from datasets import Array2D, ClassLabel, Dataset, Features, Json, List, Value
    from datasets import Image as ImageFeature

    tone = ClassLabel(names=["bad", "good"])
    kinds = {"text": Value("string"), "label": tone, "tags": List(tone), "about": {"tone": tone}, "any": List(Json())}
    kinds |= {"photo": ImageFeature(), "grid": Array2D((1, 2), "int32")}
    row = {
        "text": "a",
        "label": 1,
        "tags": [0, 1],
        "about": {"tone": 0},
        "any": [{"a": 1}, {"b": [2]}],
        "grid": [[1, 2]],
    }
    photo = {"photo": Image.open(io.BytesIO(picture("red")))}
    dataset = Dataset.from_list([row | photo, row | photo | {"label": -1}], Features(kinds))
    dataset.save_to_disk(tmp_path / "saved")
    first, second = read(tmp_path / "saved")
    assert images.load(images.reference(first.pop("photo"))).getpixel((0, 0)) == (255, 0, 0)
    assert first == row | {"label": "good", "tags": ["bad", "good"], "about": {"tone": "bad"}}
    assert second["label"] is None
    planned(tmp_path, input=tmp_path / "saved", **JOB)
    assert "'photo' holds images, which the model gets only with --image-column" in caplog.text
    dataset.to_parquet(tmp_path / "files/train.parquet")
    assert read(tmp_path / "files", split="train")[0]["label"] == "good"
    assert read(tmp_path / "files")[0]["label"] == 1  # as programs that read plain Parquet expect


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("batch_rows", [700, None])
@pytest.mark.parametrize("has_a_dictionary", [False, True])
def test_arrow_is_read_in_splits(tmp_path, new, batch_rows, has_a_dictionary):
    text = pa.array([f"row {index % 7}" for index in range(25_000)])
    rows = pa.table({"id": range(25_000), "text": text.dictionary_encode() if has_a_dictionary else text})
    with new(tmp_path / "a.arrow", rows.schema) as file:
        file.write_table(rows, batch_rows)
    assert read(tmp_path) == rows.to_pylist()
    is_one = not batch_rows or (has_a_dictionary and new is pa.ipc.new_stream)
    assert len(source.scan(source.files_of(str(tmp_path)), ()).splits) == (1 if is_one else 3)
    (tmp_path / "a.arrow").write_bytes((tmp_path / "a.arrow").read_bytes()[:-1000])
    with pytest.raises(Refused, match=r"Cannot read .*a\.arrow"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (["test.jsonl", "train.jsonl"], ["test", "train"]),
        (["dev/0.jsonl", "training/0.jsonl"], ["validation", "train"]),
        (["test-00000-of-00001.jsonl", "unsupervised-00000-of-00001.jsonl"], ["test", "unsupervised"]),
        (["split=a/0.jsonl", "split=b/0.jsonl"], ["a", "b"]),
        (["eval/test.jsonl", "eval/train.jsonl"], ["test", "train"]),
        (["test_set_dev.jsonl", "test_set_train.jsonl"], ["validation", "train"]),
        (["Submission.jsonl", "Test.jsonl", "Train.jsonl"], [None, "test", "train"]),
        (["latest.jsonl", "train.jsonl"], None),
        (["a-00000-of-00001.jsonl", "b-00000-of-00001.jsonl"], None),
    ],
)
def test_splits_are_known_by_the_names_of_files(tmp_path, names, splits):
    for name, row in zip(names, ROWS, strict=False):
        write_jsonl(tmp_path / name, [row])
    assert [row.get("split") for row in read(tmp_path)] == (splits or [None, None])
    if splits:
        assert [row["id"] for row in read(tmp_path, split=splits[1])] == [1]
    else:
        with pytest.raises(Refused, match="has no splits"):
            read(tmp_path, split="train")


def test_a_run_that_began_without_the_column_of_splits_goes_on_so(tmp_path, monkeypatch):
    path = formats.splits(tmp_path, ROWS)["input"]
    with monkeypatch.context() as patch:
        patch.setattr("raybatch.inputs.huggingface._by_name", lambda files: dict.fromkeys(each.name for each in files))
        planned(tmp_path, input=path, **JOB)
    resumed = planned(tmp_path, input=path, **JOB)
    assert resumed.is_stored and next(source.rows_of(resumed.source)).row == ROWS[0]


def test_a_split_means_the_same_once_it_has_travelled(tmp_path):
    for name, row in zip(("eval/test.jsonl", "eval/train.jsonl"), ROWS, strict=False):
        write_jsonl(tmp_path / "in" / name, [row])
    files = {}
    home = _add_input(Job(input=str(tmp_path / "in"), output="out", split="train", **JOB), files)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content and content.read_bytes())
    assert read(tmp_path / home, split="train") == [ROWS[1]]
    with pytest.raises(NoRows):
        read(tmp_path / home, split="test")
    with pytest.raises(Refused, match="the splits of"):
        _add_input(Job(input=f"{tmp_path}/in/*/*.jsonl", output="out", split="other", **JOB), files)


def test_a_folder_has_no_rows_only_if_no_data_can_be_in_it(tmp_path):
    (tmp_path / "README.md").write_text("# Drop files here")
    with pytest.raises(NoRows):
        read(tmp_path)
    (tmp_path / "today.csv").touch()
    with pytest.raises(NoRows):
        read(tmp_path)
    (tmp_path / "notes.md").write_text("Nothing new")
    with pytest.raises(Refused, match="several formats"):
        read(tmp_path)
    (tmp_path / "notes.md").unlink()
    (tmp_path / "today.dat").write_text("id,text\n1,a\n")
    with pytest.raises(Refused, match=r"Cannot tell the format of .*today\.dat"):
        read(tmp_path)
    formats.workbook(tmp_path, ROWS)
    assert read(tmp_path, input_format="xlsx") == ROWS


def test_input_format_takes_no_backup_beside_the_file_that_it_names(tmp_path, caplog):
    write_jsonl(tmp_path / "a.jsonl.bak", ROWS), write_jsonl(tmp_path / "b.txt", ROWS[:1])
    assert read(tmp_path, input_format="jsonl") == [*ROWS, ROWS[0]]
    write_jsonl(tmp_path / "a.jsonl", ROWS)
    assert read(tmp_path, input_format="jsonl") == ROWS and "Skipping 2 file(s)" in caplog.text


def test_the_categories_of_polars_reach_the_output(tmp_path):
    import polars

    frame = polars.DataFrame({"text": ["a", "b"], "kind": polars.Series(["x", "y"], dtype=polars.Categorical)})
    frame.write_ipc(tmp_path / "a.arrow")
    scanned = source.scan(source.files_of(str(tmp_path)), ())
    assert pa.Table.from_pylist(read(tmp_path), scanned.schema).take([1, 0]).to_pylist() == frame.to_dicts()[::-1]


def test_a_file_that_the_card_leaves_out_is_named_and_stays_in_a_run_that_began_with_it(tmp_path, caplog):
    write_jsonl(tmp_path / "in/a.jsonl", ROWS), write_jsonl(tmp_path / "in/b.jsonl", ROWS)
    planned(tmp_path, input=tmp_path / "in", **JOB)
    (tmp_path / "in/README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: a.jsonl\n---\n")
    assert read(tmp_path / "in") == ROWS and "README.md does not list, such as b.jsonl" in caplog.text
    assert planned(tmp_path, input=tmp_path / "in", **JOB).is_stored


def test_a_card_says_which_files_count(tmp_path):
    for name in ("main/a.jsonl", "main/b.jsonl", "other/a.jsonl", "raw.jsonl"):
        write_jsonl(tmp_path / name, [{"text": name}])
    main = "- config_name: main\n  data_files:\n  - {split: one, path: main/a*}\n  - {split: two, path: [main/b*]}\n"
    other = "- config_name: other\n  data_dir: other\n"
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{main}{other}---\n# A dataset")
    with pytest.raises(Refused, match=f"subsets main, other.*as in {tmp_path}/main"):
        read(tmp_path)
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{main}  default: true\n{other}---\n")
    assert read(tmp_path) == [{"text": "main/a.jsonl", "split": "one"}, {"text": "main/b.jsonl", "split": "two"}]


def test_a_dataset_on_the_hub_stays_at_its_commit_and_outlasts_a_503(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", (hub := Hub()).url)
    first = hub.commit(formats.splits(tmp_path / "first", ROWS)["input"])
    job = JOB | {"input": "hf://datasets/org/data", "split": "test"}
    planned(tmp_path, **job)
    hub.commit(formats.splits(tmp_path / "second", ROWS[:2])["input"])
    resumed, hub.failures = planned(tmp_path, **job), 1
    assert resumed.is_stored and f"@{first}/" in resumed.source.files[0].url
    assert [item.row for item in source.rows_of(resumed.source)] == ROWS
    assert read("hf://datasets/org/data/data/test-*") == ROWS[:2]
    assert read(f"hf://datasets/org/data@{first}/data/test-00000-of-00001.parquet") == ROWS
    with pytest.raises(Refused, match=r"no dataset .*org/other.*HF_TOKEN"):
        read("hf://datasets/org/other")
    hub.close()


def test_each_text_file_is_a_row_unless_the_folder_holds_other_data(tmp_path):
    contents = {"README.md": b"# About", "a/2.TXT": b"\xef\xbb\xbfone\r\ntwo", "a/10.md": b"", "b.txt": b"caf\xe9"}
    (tmp_path / "a").mkdir()
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    rows = [("README.md", "", "# About"), ("a/2.TXT", "a", "one\ntwo"), ("a/10.md", "a", "")]
    expected = [*(dict(zip(("name", "folder", "text"), row, strict=True)) for row in rows), "b.txt is not UTF-8 text."]
    assert read(tmp_path) == expected
    formats.csv(tmp_path, ROWS), formats.workbook(tmp_path, ROWS)
    with pytest.raises(Refused, match="--input-format csv or --input-format text or --input-format xlsx"):
        read(tmp_path)
    assert read(tmp_path, input_format="text") == expected


def test_a_readme_is_never_taken_for_the_data_beside_it(tmp_path):
    (tmp_path / "README.md").write_text("# About")
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "000000_0")
    with pytest.raises(Refused, match=r"000000_0 .* seems to be Parquet. Give --input-format parquet"):
        read(tmp_path)
    assert read(tmp_path, input_format="parquet") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("a.txt", b"id\ttext\n1\ta\n", "a table with tabs. Give --input-format tsv"),
        ("a.txt", b"One prompt.\nAnother.\n", "--input-format tsv --header text.*--input-format text"),
        ("a.jsonl", b"id,text\n1,a\n", "a CSV. Give --input-format csv"),
        ("a.csv", b'{"id": 1, "text": "a"}\n{"id": 2, "text": "b"}\n', "JSON. Give --input-format jsonl"),
        ("a.csv", b"PK\x03\x04\x14\0[Content_Types].xml", "a workbook. Give --input-format xlsx"),
        ("a.xlsx", b"id;text\n1;a\n", "a CSV. Give --input-format csv"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", r"Excel 97.*Save it as \.xlsx"),
        ("a.jsonl", b"\x1f\x8b\x08\0\0", r"gzip. Add \.gz"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", b"good,Nice film\nbad,Dull film\n", "from the file's first row.*--header id,text"),
    ],
)
def test_a_refusal_says_what_the_file_seems_to_be_and_how_to_read_it(tmp_path, name, content, advice):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refused, match=advice):
        planned(tmp_path, input=tmp_path / name, **JOB)


@pytest.mark.parametrize(
    "text",
    [
        '1,"Hello, world"\n2,"two\nlines"\n',
        '\ufeff\r\n1;Hello, world\r\n\r\n2;"two\nlines"',
        'ID,Text\n1,"Hello, world"\n2,"two\nlines"\n',
    ],
)
def test_a_csv_without_a_header_loses_no_row(tmp_path, text):
    (path := tmp_path / "a.csv").write_bytes(text.encode())
    assert read(path, header=["id", "text"]) == [{"id": "1", "text": "Hello, world"}, {"id": "2", "text": "two\nlines"}]
    with pytest.raises(Refused, match="and header names 3 column"):
        read(path, header=["id", "text", "label"])
    if "ID" not in text:
        with pytest.raises(Refused, match=r"seems to have no header.*--header"):
            source.scan(source.files_of(str(path)), ())  # as for a job with hooks


def test_given_names_find_their_row_below_a_title_or_say_that_it_is_unclear(tmp_path):
    (path := tmp_path / "a.csv").write_text("Report,March\n\nid,text\n1,a\n")
    assert read(path, header=["id", "text"]) == [{"id": "1", "text": "a"}]
    path.write_text("Report,March\nid,text\n1,a\n")
    with pytest.raises(Refused, match=r"line 2 holds the names .* may be a title or data"):
        read(path, header=["id", "text"])


@pytest.mark.parametrize(("text", "is_doubted"), [("id,text,100\n1,a,0.5\n", False), ("name,10\nbob,1\n", True)])
def test_a_header_may_have_a_number_for_a_name(tmp_path, caplog, text, is_doubted):
    (tmp_path / "a.csv").write_text(text)
    assert source.scan(source.files_of(str(tmp_path)), ()).schema.names == text.split()[0].split(",")
    assert ("seems to have no header" in caplog.text) == is_doubted


@pytest.mark.parametrize("write", [formats.csv, formats.workbook])
def test_a_row_of_units_or_a_total_is_read_with_a_warning(tmp_path, caplog, write):
    rows = [row | {"price": 2} for row in ROWS]
    assert read(write(tmp_path, rows)["input"]) and not caplog.text
    units, total = {"id": None, "text": None, "price": "EUR"}, {"id": "Total", "text": None, "price": 12}
    assert len(read(write(tmp_path, [units, *rows, total])["input"])) == len(rows) + 2
    assert "holds only 'EUR', and may be no data" in caplog.text and "holds only 'Total | 12'" in caplog.text


def test_a_suggestion_is_near_or_none():
    assert [suggest(name, ["text", "table", "Max-Tokens"]) for name in ("tetx", "max_token", "label", "context")] == [
        *(" Did you mean 'text'?", " Did you mean 'Max-Tokens'?", "", "")
    ]


def test_sharegpt_turns_become_messages():
    turns = [{"from": name, "value": name, "weight": 0} for name in ("system", "Human", "gpt", "human")]
    assert [each["role"] for each in messages.conversation(turns)] == ["system", "user", "assistant", "user"]
    assert messages.conversation(turns)[1] == {"role": "user", "content": "Human"}
    with pytest.raises(RowError, match="from 'narrator'"):
        messages.conversation([{"from": "narrator", "value": "x"}])
