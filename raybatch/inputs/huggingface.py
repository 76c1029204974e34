"""Reads Hugging Face datasets: their commit on the hub, the files of their splits, and their features.

In this module a split is a part of a dataset, such as train or test. The splits are those that `save_to_disk` or the
dataset's card lists, or else those that the names of its files show.
"""

import dataclasses
import json
import logging
import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from glob import has_magic
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from fsspec.utils import glob_translate

from raybatch import storage
from raybatch.column_types import contains_type, json_field, table, with_types
from raybatch.datatypes import Fields
from raybatch.errors import NoRows, Refused, suggest
from raybatch.inputs.files import InputFile, suffix_of
from raybatch.inputs.listing import Listing, ReadOptions

log = logging.getLogger(__name__)

DATASETS = "hf://datasets/"

SPLIT_COLUMN = "split"
_CARD = "README.md"
_MAX_CARD_BYTES = 4 << 20
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_NO_DATA_FILES = (_CARD, "config.json", *_METADATA_FILES)  # which no wildcard of a card matches
# The words by which the datasets library knows a split.
_SPLIT_KEYWORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")

# Options in a card that change a file's rows, and that raybatch does not apply.
_READER_OPTIONS = (
    *("field", "names", "column_names", "header", "skiprows", "skipfooter", "nrows", "usecols", "columns", "filters"),
    *("comment", "quotechar", "quoting", "escapechar"),
)

_Splits = dict[str, str | None]  # by a file's name, in the order of its rows
_Listed = list[tuple[str, str | None]]  # the same as pairs, since a card may list a file several times

IS_A_DATASET = "is_a_dataset"  # in a file's dialect. Any other Parquet file keeps its numbers
_Change = Callable[[Any], Any]


def pin_to_commit(source: str, options: ReadOptions) -> tuple[str, Fields]:
    """Return a hub dataset's URL with its commit in it, and the entries that its files' dialects get.

    Any other input stays as it is.
    """
    if not source.startswith(DATASETS):
        return source, {}
    from huggingface_hub import HfApi

    fs, path = storage.locate(source)
    try:
        named = storage.with_retries(fs, partial(fs.resolve_path, path))
    except FileNotFoundError as error:
        raise Refused(f"The hub has no dataset {error}. A private or gated one needs HF_TOKEN.") from None
    identity = f"{named.repo_id}@{named.revision}"
    begun_on, commit = options.pin()
    if begun_on == identity:
        log.info("The dataset is read at the commit %s, at which this run began.", commit)
    else:
        about = partial(HfApi(fs.endpoint).dataset_info, named.repo_id, revision=named.revision)
        commit = storage.with_retries(fs, about).sha
    url = f"{DATASETS}{named.repo_id}@{commit}/{named.path_in_repo}".rstrip("/")
    return url, {"pin": [identity, commit], IS_A_DATASET: True}


def dataset_files(
    listing: Listing, options: ReadOptions, readable: Callable[[list[InputFile]], list[InputFile]]
) -> list[InputFile]:
    """Return the files of the job's split. With none given, return those of all, each with its split as a column."""
    listed = list(_saved_splits(listing, options).items())
    if not (listed or _began_as_plain_files(listing, options)):
        listed = _card_files(listing, options)
    data = [name for name in listing.entries if posixpath.basename(name) not in _METADATA_FILES]
    files = [] if listed else readable(listing.files(data or None))
    pairs = listed or list(_by_name(files).items())
    names = list(dict.fromkeys(split for _, split in pairs if split))
    if options.split:
        split = _split_named(options.split, names, listing.source)
        listing.of_other_splits = [] if listed else [name for name, each in pairs if each != split]
        pairs = [pair for pair in pairs if pair[1] == split]
    for name in dict(pairs).keys() - listing.entries:
        raise Refused(f"The dataset at {listing.source} lists {listing.url(name)}, which is missing.")
    found = {file.name: file for file in files or readable(listing.files(dict(pairs)))}
    pairs = [pair for pair in pairs if pair[0] in found]
    files = [_copy(found[name]) for name, _ in pairs]
    if len(names) > 1 and not options.split:
        log.info(
            "The input has the splits %s, which the column split tells apart. --split reads one.", ", ".join(names)
        )
        for file, (_, own) in zip(files, pairs, strict=True):
            file.partition.setdefault(SPLIT_COLUMN, own)
    for file in files if listed or options.split or len(names) > 1 else ():
        file.dialect[IS_A_DATASET] = True
    return files


def _copy(file: InputFile) -> InputFile:
    return dataclasses.replace(file, partition=dict(file.partition), dialect=dict(file.dialect))


def _began_as_plain_files(listing: Listing, options: ReadOptions) -> bool:
    """Return whether the resumed run read these files without regard to a dataset's card."""
    begun = options.resumed_files()
    return bool(begun) and all(each.name in listing.entries and IS_A_DATASET not in each.dialect for each in begun)


def _split_named(given: str, names: list[str], source: str) -> str:
    """Return the split that the job names, also by a synonym such as dev for validation, or refuse the name."""

    def meaning(name: str) -> str:
        return _SPLIT_KEYWORDS.get(name.casefold(), name.casefold())

    if found := [name for name in names if name == given] or [
        each for each in names if meaning(each) == meaning(given)
    ]:
        return found[0]
    if not names:
        raise Refused(f"split is '{given}', and {source} has no splits. For a column of that name, use --where.")
    raise Refused(f"split is '{given}', and the splits of {source} are {', '.join(names)}.{suggest(given, names)}")


def _saved_splits(listing: Listing, options: ReadOptions) -> _Splits:
    """Return the split of each file that `save_to_disk` has listed.

    Its folder also holds what `map` and `filter` have cached, and the shards of an earlier save.
    """
    entries = listing.entries
    states = [name for name in entries if posixpath.basename(name) == "state.json"]
    folders = [
        folder for folder in map(posixpath.dirname, states) if posixpath.join(folder, _METADATA_FILES[0]) in entries
    ]
    if folders and "dataset_dict.json" in entries:
        folders = json.loads(listing.read_companion("dataset_dict.json"))["splits"]
    else:
        folders.sort()
        if folders and "" not in folders and not options.is_of_an_earlier_release:
            _refuse_data_outside(listing, folders)
    splits: _Splits = {}
    for folder in folders:
        state = json.loads(listing.read_companion(posixpath.join(folder, "state.json")))
        listing.companions.append(posixpath.join(folder, _METADATA_FILES[0]))
        for name in (posixpath.join(folder, each["filename"]) for each in state["_data_files"]):
            splits[name] = folder or state.get("_split")
    if folders and not splits:
        raise NoRows(f"The input has no rows: the dataset at {listing.source} is empty.")
    return splits


def _refuse_data_outside(listing: Listing, saved_folders: list[str]) -> None:
    inside = tuple(f"{folder}/" for folder in saved_folders)
    for file in listing.files(name for name in listing.entries if not name.startswith(inside)):
        if file.format and not file.kind.is_known_by_its_hash and posixpath.basename(file.name) not in _NO_DATA_FILES:
            raise Refused(
                f"{listing.source} holds a saved dataset and also {file.name}. "
                "Give the dataset's own folder as the input, or choose the other files with a glob."
            )


def _card_files(listing: Listing, options: ReadOptions) -> _Listed:
    """List the files of the card's default subset. The others may hold the same rows in another format."""
    subsets = {str(each.get("config_name")): each for each in _subsets(listing)}
    if not subsets:
        return []
    usual = [each for name, each in subsets.items() if each.get("default") or name == "default" or len(subsets) == 1]
    if not usual:
        example = _patterns(next(iter(subsets.values())))[0][1]
        raise Refused(
            f"{listing.source} has the subsets {', '.join(list(subsets)[:20])}. "
            f"Give the files of one as the input, as in {listing.url(posixpath.dirname(example) or example)}."
        )
    if options.is_of_an_earlier_release:
        splits = _legacy_subset_files(listing, usual[0])
    else:
        splits = _subset_files(listing, usual[0])
        _refuse_other_rows(listing, options, usual[0], splits)
    if len(subsets) > 1:
        log.info("Of the input's %d subsets, its default one is read: %s.", len(subsets), usual[0].get("config_name"))
    elif splits:
        others = listing.files(listing.entries.keys() - dict(splits).keys() - {*_METADATA_FILES})
        if names := [file.name for file in others if file.format and not file.kind.is_one_row]:
            log.warning("Skipping %d file(s) that %s does not list, such as %s.", len(names), _CARD, names[0])
    return splits


def _matcher(pattern: str) -> Callable[[str], object]:
    return re.compile(glob_translate(re.sub(r"(?<=[^/])\*\*|\*\*(?=[^/])", "*", pattern))).match


def _subset_files(listing: Listing, subset: Any) -> _Listed:
    """List a subset's files as `load_dataset` does: once for each pattern that matches, and in the order of text."""
    listed: _Listed = []
    for split, pattern in _patterns(subset):
        matches = _matcher(pattern)
        listing.add_underscored(matches)
        if has_magic(pattern):
            names = sorted(name for name in listing.entries if matches(name))
            names = [name for name in names if posixpath.basename(name) not in _NO_DATA_FILES]
        else:
            names = [pattern]  # which is refused if it is missing
        if subset.get("data_files"):
            listed += [(name, split or "train") for name in names]
        else:
            splits = _by_name(listing.files(names))
            listed += [(name, splits[name] if any(splits.values()) else "train") for name in names]
    if not listed:
        raise NoRows(f"The input has no rows: no file matches what {listing.url(_CARD)} lists.")
    return listed


def _legacy_subset_files(listing: Listing, subset: Any) -> _Listed:
    """List each file once, in the last split that names it."""
    splits: _Splits = {}
    for split, pattern in _patterns(subset):
        files = listing.files(filter(_matcher(pattern), listing.entries.keys() - {_CARD}))
        splits |= {file.name: split for file in files} if split else _by_name(files)
    return list(splits.items())


def _refuse_other_rows(listing: Listing, options: ReadOptions, subset: Any, listed: _Listed) -> None:
    """Refuse a subset from whose files `load_dataset` would make other rows than raybatch does."""
    applied = ("names", "column_names", "header") if options.header else ()
    if option := next((name for name in _READER_OPTIONS if name in subset and name not in applied), None):
        raise Refused(
            f"{listing.url(_CARD)} gives the option '{option}', which raybatch does not apply. "
            "Give the data files themselves as the input, or a copy that save_to_disk has written."
        )
    if not options.input_format and all(suffix_of(name)[0] == ".txt" for name, _ in listed):
        raise Refused(
            f"{listing.url(_CARD)} lists text files. For a row from each line, give --input-format tsv --header text. "
            "--input-format text makes one row of each file."
        )


def _subsets(listing: Listing) -> list[Any]:
    """Return the `configs` of the dataset's card."""
    if listing.is_one_file or not 0 < listing.entries.get(_CARD, {}).get("size", 0) <= _MAX_CARD_BYTES:
        return []
    head = re.match(rb"(?s)\s*---\r?\n(.*?)\n---", listing.read_companion(_CARD))
    if not (head and re.search(rb"(?m)^configs:", head[1])):
        return []
    import yaml  # every Parquet reader imports this module, and few need it

    return [each for each in yaml.safe_load(head[1])["configs"] or () if isinstance(each, dict)]


def _patterns(subset: Any) -> list[tuple[str | None, str]]:
    """Return a subset's file patterns, each with its split if the card names one."""

    def several(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    entries = (each if isinstance(each, dict) else {"path": each} for each in several(subset.get("data_files") or "**"))
    return [
        (str(each["split"]) if "split" in each else None, posixpath.normpath(f"{subset.get('data_dir') or '.'}/{path}"))
        for each in entries
        for path in several(each["path"])
    ]


def _by_name(files: list[InputFile]) -> _Splits:
    """Return the split that each file's name shows.

    All are None unless some name has a split's keyword, and the names show several splits or all show the same.
    """
    if not any(SPLIT_COLUMN in file.partition or _split_by_keyword(file.name) for file in files):
        return dict.fromkeys(file.name for file in files)
    # What all names begin with, as in eval/train.csv and eval/test.csv, may hide their splits.
    letters = os.path.commonprefix([file.name for file in files])  # noqa: RUF071
    common = re.sub(r"[^-._ /]*$", "", letters)
    whole, own = (
        {file.name: _split_of(file, file.name.removeprefix(start)) for file in files} for start in ("", common)
    )
    several = (each for each in (whole, own) if len(set(each.values()) - {None}) > 1)
    return next(several, whole if all(whole.values()) else dict.fromkeys(whole))


def _split_of(file: InputFile, path: str) -> str | None:
    folder, name = posixpath.split(path)
    by_the_folder = file.partition.get(SPLIT_COLUMN) or _split_by_keyword(folder)
    if by_the_folder or (file.format and file.kind.is_one_row):  # whose own name is a title
        return by_the_folder
    shard = _SHARD.match(name)
    return shard[1] if shard and shard[1] not in ("data", "part") else _split_by_keyword(name)


def _split_by_keyword(name: str) -> str | None:
    return next(
        (_SPLIT_KEYWORDS[word] for word in re.split(r"[-._ 0-9/]", name.casefold()) if word in _SPLIT_KEYWORDS), None
    )


@dataclass
class FeatureDecoder:
    """Turns a file's batches into those of `schema`, in which a class label is its name and JSON is its values."""

    schema: pa.Schema
    images: list[str] = field(default_factory=list)  # columns
    _changes: dict[int, Callable[[pa.Array], pa.Array]] = field(default_factory=dict)

    @classmethod
    def of(cls, file: InputFile, stored: pa.Schema) -> "FeatureDecoder":
        """Return the decoder for a file. It changes nothing unless the file is Arrow or belongs to a dataset."""
        return cls.for_dataset(stored) if file.format == "arrow" or file.dialect.get(IS_A_DATASET) else cls(stored)

    @classmethod
    def for_dataset(cls, stored: pa.Schema) -> "FeatureDecoder":
        """Return a decoder for the features that the schema's metadata names."""
        decoder = cls(stored)
        features = _features(stored)
        for index, each in enumerate(stored):
            decoder._add(index, each, features.get(each.name))
        decoder.images = [
            name for name, each in features.items() if isinstance(each, dict) and each.get("_type") == "Image"
        ]
        return decoder

    def _add(self, index: int, stored: pa.Field, feature: Any) -> None:
        """Register how a column is decoded, if it needs to be, and update the schema."""
        # The library registers types of its own for arrays, which a worker that has not imported it lacks.
        plain = with_types(stored.type, lambda kind: kind.storage_type if isinstance(kind, pa.ExtensionType) else kind)
        kind, change = _decoding(plain, feature)
        has_json = contains_type(plain, lambda each: isinstance(each, pa.JsonType))
        new = json_field(stored.name) if has_json else pa.field(stored.name, kind)

        def one_by_one(column: pa.Array) -> pa.Array:
            assert change
            rows = [{new.name: None if value is None else change(value)} for value in column.to_pylist()]
            return table(rows, pa.schema([new]))[0].combine_chunks()

        if change and pa.types.is_integer(plain):
            names = pa.array(feature["names"], pa.string())
            self._changes[index] = lambda column: names.take(pc.index_in(column, pa.array(range(len(names)))))
        elif change:
            self._changes[index] = one_by_one
        elif plain != stored.type:
            self._changes[index] = lambda column: column.cast(plain)
        else:
            return
        self.schema = self.schema.set(index, new)

    def __call__(self, batch: pa.RecordBatch | pa.Table) -> pa.RecordBatch | pa.Table:
        for index, change in self._changes.items():
            batch = batch.set_column(index, self.schema.field(index), change(batch.column(index)))
        return batch


def _features(schema: pa.Schema) -> Fields:
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return dict((about.get("info") or {}).get("features") or {})


def _decoding(kind: pa.DataType, feature: Any) -> tuple[pa.DataType, _Change | None]:
    """Return the type that a feature's values get, and the function that converts one, if any is needed.

    A label outside its names, as -1 is, means that there is none.
    """
    feature = feature[0] if isinstance(feature, list) else feature or {}  # older files write a list so
    if isinstance(kind, pa.JsonType):
        return pa.string(), json.loads
    if pa.types.is_integer(kind) and feature.get("_type") == "ClassLabel" and feature.get("names"):
        return pa.string(), dict(enumerate(feature["names"])).get
    # Older files keep a list of structs as a struct of lists, so a feature's lists need not be where the type's are.
    inner = feature["feature"] if isinstance(feature.get("_type"), str) and "feature" in feature else feature
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        element, change = _decoding(kind.value_type, inner)
        if change:
            return pa.list_(element), lambda values: [None if each is None else change(each) for each in values]
    if pa.types.is_struct(kind) and isinstance(inner, dict):
        fields = {each.name: _decoding(each.type, inner.get(each.name)) for each in kind}
        if changes := {name: change for name, (_, change) in fields.items() if change}:
            struct = pa.struct([(name, each) for name, (each, _) in fields.items()])
            return (
                struct,
                lambda row: row | {key: new(row[key]) for key, new in changes.items() if row[key] is not None},
            )
    return kind, None
