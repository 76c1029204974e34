"""Shared prefixes travel together and repeats are asked once, with no change to the output."""

import itertools
import random

import pytest
import ray
from hypothesis import given
from hypothesis import strategies as st

import raybatch
from raybatch.datatypes import Item, Request
from raybatch.pipeline import global_sort
from raybatch.pipeline.batch import RowStream
from raybatch.pipeline.ordering import BatchBuilder, batch_limits
from tests.support.helpers import BASE_MODEL, by_id, read_rows, write_jsonl
from tests.support.stand_in import JOB, standing_in

SYSTEM = "Answer from the document alone, and say so when it does not tell. " * 5


def questions(documents, each):
    texts = [f"{document} {'lorem ipsum ' * 40}? {index}" for document in range(documents) for index in range(each)]
    random.Random(0).shuffle(texts)
    return texts


def packed(texts, sampling=None, **options):
    chats = ([{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}] for text in texts)
    items = [Item(index, {}, request=Request(chat, sampling=sampling or {})) for index, chat in enumerate(chats)]
    return list(BatchBuilder(**options).batches(items, len(items)))


def document_runs(texts):
    """How often the sequence turns to a document."""
    return len(list(itertools.groupby(text.split()[0] for text in texts)))


@pytest.mark.parametrize("each", [3, 20, 45])
def test_a_document_after_a_common_system_prompt_stays_in_one_batch(each):
    texts = questions(30, each)
    batches = [[texts[item.position] for item in batch] for batch in packed(texts, replicas=4)]
    assert sum(map(document_runs, batches)) == 30 and len(batches) >= 3


def test_one_giant_group_is_spread_and_rows_that_share_nothing_keep_their_order():
    assert max(map(len, packed(questions(1, 1000), replicas=8))) <= 1000 // 16
    assert [item.position for batch in packed(questions(200, 1)) for item in batch] == list(range(200))


def arranged(requests, **options):
    items = [Item(index, {}, request=request) for index, request in enumerate(requests)]
    return [[item.position for item in batch] for batch in BatchBuilder(**options).batches(items, len(items))]


def test_rows_are_grouped_by_their_tools_and_by_the_text_of_their_parts():
    def chat(content, tool=None):
        return Request([{"role": "user", "content": content}], template_kwargs={"tools": [tool * 200]} if tool else {})

    assert arranged([chat(f"q{index}", tool) for index, tool in enumerate("abab")]) == [[0, 2, 1, 3]]
    parts = [{"type": "text", "text": "a" * 200 + " isn't it?"}]
    assert arranged([chat("a" * 200), chat("b" * 200), chat(parts)]) == [[0, 2, 1]]


def test_long_prompts_of_short_rows_fill_a_batch_and_a_long_document_still_stays_whole():
    assert max(map(len, arranged([Request(prompt=f"{index}{'x' * 100_000}") for index in range(100)]))) <= 42
    requests = [Request(prompt=f"{index % 4}{'x' * 100_000}{index}") for index in range(240)]
    items = [Item(index, {}, request=request) for index, request in enumerate(requests)]
    assert [len(batch) for batch in BatchBuilder(replicas=2).batches(items, 100_000)] == [60] * 4


@pytest.mark.parametrize(("documents", "each", "times"), [(8192, 1, 1), (46, 180, 1), (200, 1, 10), (13, 1, 1)])
def test_the_replicas_that_start_first_cannot_hold_all_the_batches(documents, each, times):
    requests = [Request(prompt=text, sampling={"temperature": 0}) for text in questions(documents, each) * times]
    smallest, batches_each, fair = batch_limits(len(requests), 500, 8, 32, 1024)
    assert len(arranged(requests, replicas=8, smallest=smallest, fair=fair)) > 6 * batches_each


def test_a_replica_holds_enough_to_fill_its_engine():
    smallest, batches_each, _ = batch_limits(1_000_000, 500, 8, 32, 1024)
    assert smallest * batches_each == 2048
    assert batch_limits(4096, 1 << 20, 8, 32, 1024)[:2] == (4, 16)


def test_the_global_order_sees_past_a_long_common_prefix():
    texts = [SYSTEM * 100 + text for text in questions(6, 5)]
    items = [Item(index, {}, request=Request(prompt=text)) for index, text in enumerate(texts)]
    [block] = global_sort.with_keys(RowStream(items, 30))
    ordered = [
        item.request.prompt.removeprefix(SYSTEM * 100)
        for item in global_sort.stream_of(block.sort_by(global_sort.KEY), 30).items
    ]
    assert document_runs(ordered) == 6 and len(block[global_sort.KEY].unique()) == 30


@pytest.mark.usefixtures("local_ray")
@pytest.mark.slow
def test_files_that_fill_a_window_and_a_bit_are_one_window_and_the_record_has_the_rates(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / "in" / f"{name}.jsonl", ({"text": f"q{index}"} for index in range(6000)))
    with standing_in():
        done = raybatch.run(tmp_path / "in", tmp_path / "out", temperature=0, gpu_hour_price=2, **JOB)
    [attempt] = done.attempts
    assert attempt["rows_merged"] == done.rows_merged == 6000
    assert attempt["tokens_per_second"] == done.tokens_per_second > 0
    assert attempt["cost_per_1000_rows"] == done.cost_per_1000_rows > 0


@pytest.mark.parametrize(
    ("sampling", "asked"), [({"temperature": 0}, 2), ({"seed": 0}, 2), ({}, 3), ({"temperature": 1, "seed": -1}, 3)]
)
def test_only_determined_requests_are_merged(sampling, asked):
    assert sum(map(len, packed(["a", "b", "a"], sampling))) == asked


@given(
    st.lists(st.lists(st.sampled_from(["a" * 64, "b" * 100, "c"]), max_size=4).map("".join), max_size=60),
    st.integers(1, 70),
    st.integers(1, 9),
    st.booleans(),
)
def test_every_row_is_in_one_batch_within_its_window(texts, window, size, by_prefix):
    seen = []
    for batch in packed(
        texts, {"temperature": 0}, window_rows=window, smallest=size, order="window" if by_prefix else "input"
    ):
        assert batch and all(
            texts[duplicate.position] == texts[item.position] for item in batch for duplicate in item.duplicates
        )
        seen += [each.position for item in batch for each in (item, *item.duplicates)]
    assert sorted(seen) == list(range(len(texts)))
    assert all(position // window == index // window for index, position in enumerate(seen))


@pytest.mark.parametrize(
    ("fields", "is_grouped"), [({}, True), ({"order": "input"}, False), ({"order": "global", "order_window": 5}, True)]
)
@pytest.mark.slow
def test_an_endpoint_gets_each_document_in_one_go_and_the_output_is_in_input_order(
    run, server, tmp_path, fields, is_grouped
):
    texts = questions(12, 10)
    source = write_jsonl(tmp_path / "in.jsonl", ({"text": text} for text in texts))
    rows = run(source, system=SYSTEM, batch_size=1, **fields)
    assert [row["response"] for row in rows] == [f"echo: {text}" for text in texts]
    # Batches of one row, and Ray may swap those that it sends at the same moment.
    assert document_runs(server.texts) < 45 if is_grouped else document_runs(server.texts) > 90


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(("ask_once", "asked"), [(True, 4), (False, 12)])
def test_repeats_get_one_answer_and_their_own_row(tmp_path, ask_once, asked):
    source = write_jsonl(tmp_path / "in.jsonl", ({"id": index, "text": f"q{index % 4}"} for index in range(12)))
    with standing_in():
        done = raybatch.run(source, tmp_path / "out", temperature=0, seed=1, ask_once=ask_once, **JOB)
    rows = by_id(read_rows(tmp_path / "out"))
    assert all(row["response"].startswith(f"q{index % 4}|") for index, row in rows.items())
    assert len({row["response"] for row in rows.values()}) == asked
    assert (done.rows_done, done.rows_merged, done.prompt_tokens - done.cached_tokens) == (12, 12 - asked, 3 * asked)
    assert done.completion_tokens == 2 * asked and all(row["completion_tokens"] == 2 for row in rows.values())
    assert done.tokens_per_second == round(5 * asked / done.attempts[0]["working_seconds"], 1)
    forecast = raybatch.plan(source, temperature=0, ask_once=ask_once, tokens_per_second=1, **JOB)
    assert forecast.seconds == pytest.approx((forecast.prompt_tokens + forecast.completion_tokens) * asked / 12)


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize("order", ["window", "global"])
@pytest.mark.slow
def test_the_processor_groups_and_merges_across_blocks(tmp_path, order):
    texts, journal = questions(6, 5) * 2, tmp_path / "journal"
    config = raybatch.vLLMEngineProcessorConfig(model_source=BASE_MODEL, batch_size=8)
    with standing_in("raybatch.pipeline.processor", journal=journal):
        processor = raybatch.build_llm_processor(
            config, lambda row: {"sampling_params": {"temperature": 0}}, order=order
        )
    given = ray.data.from_items(
        [{"id": index, "text": text} for index, text in enumerate(texts)], override_num_blocks=4
    )
    rows = by_id(processor(given).take_all())
    assert [rows[index]["response"].split("|")[0] for index in range(60)] == texts
    asked = journal.read_text().splitlines()[1:]
    assert (len(asked), document_runs(asked)) == (30, 6)


def test_texts_to_embed_travel_with_those_of_similar_length():
    items = [Item(n, {}, request=Request(inputs=["x" * length])) for n, length in enumerate((1, 90, 2, 80))]
    batches = BatchBuilder(smallest=2, largest=2).batches(items, 4)
    assert [[item.position for item in batch] for batch in batches] == [[1, 3], [2, 0]]
