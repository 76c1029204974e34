"""What a model is asked and what it answers, against its own library, on many kinds of tokenizer and saved setting."""

import asyncio
import contextlib
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ray
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertModel

import raybatch
from raybatch import migrations
from raybatch.cache.keys import KeyMaker, namespace_of
from raybatch.datatypes import Item
from raybatch.engines.choose import choose
from raybatch.errors import RowError
from tests.support.helpers import settings_of
from tests.support.made_models import TOKENIZERS, small_llama, small_tokenizer
from tests.support.questions import QUICK_START

pytestmark = [pytest.mark.slow, pytest.mark.model, pytest.mark.usefixtures("local_ray")]
ON_BOTH = ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.release])]
TEMPLATES = {
    "ends in a newline": "<s>{% for m in messages if m.role != 'system' %}{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{{ 'assistant\n' if add_generation_prompt }}",
    "puts a blank before the answer": "<s>{% for m in messages %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + '</s>' }}{% endfor %}",
    "ends in a special token": "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    "{{ '<s>' if add_generation_prompt }}",
}
NEWLINE = TEMPLATES["ends in a newline"]
CHOICES = ["yes", "no", "not sure"]
QUESTION = {"role": "user", "content": "Is it good?"}


@contextlib.contextmanager
def engine_for(model, engine="transformers", engine_kwargs=None, **fields):
    """Yields a function that gives a row's results, as in a job with these fields and its own."""
    engine_kwargs = (engine_kwargs or {}) | (QUICK_START | {"enable_lora": False} if engine == "vllm" else {})
    settings = settings_of(model, engine=engine, engine_kwargs=engine_kwargs, **fields)

    async def start():
        # That guard is for an actor. It would kill pytest as it exits, and so turn its status into a failure.
        with mock.patch("raybatch.engines.vllm.startup.end_children_with_this_process"):
            return choose(settings).start()

    def ask(text=None, *, raw=None, messages=None, is_legacy=False, **own):
        task = settings_of(model, **fields | own).task
        item = Item(0, {"text": text, "messages": messages}, hook_keys=raw and {"prompt": raw})
        request = (migrations.legacy_task(task) if is_legacy else task).prepare(item)
        return task.results(item, runner.run(started.answer(request)))

    with asyncio.Runner() as runner:
        started = runner.run(start())
        try:
            yield ask
        finally:
            runner.run(started.close())


def loaded(model):
    return AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)


def scores_of(network, whole_texts):
    """Each choice's share of the probability of the tokens of prompt, choice and end together."""
    totals = [
        -network(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in (torch.tensor([each]) for each in whole_texts)
    ]
    return pytest.approx(dict(zip(CHOICES, torch.stack(totals).softmax(0).tolist(), strict=True)), rel=0.01)


def test_scores_are_of_the_tokens_that_follow_the_prompt(scripted):
    scores = scripted("Is it good?", choices="yes,no", scores=True)
    assert scores["response"] == "yes" and scores["scores"]["yes"] == pytest.approx(0.9, abs=0.001)


@pytest.fixture(scope="module", params=ON_BOTH)
def scripted(request, tmp_path_factory):
    """A SentencePiece model that says yes 90% of the time, but ▁no more often than ▁yes."""
    script = {
        "\n": {"yes": 0.81, "no": 0.09, "▁yes": 0.028, "▁no": 0.072},
        "?": {"▁Thursday": 1},
        "!": {"▁sure": 0.51, "▁not": 0.49},
    }
    script |= {word: {"</s>": 1} for word in ("yes", "no", "▁yes", "▁no", "▁Thursday", "▁sure", "▁not")}
    model = small_llama(tmp_path_factory.mktemp("scripted"), "llama2", NEWLINE, script, top_k=1)
    with engine_for(model, request.param) as ask:
        yield ask


def test_a_raw_prompt_has_one_start_token_and_its_answer_keeps_its_first_blank(scripted):
    with_it, without = scripted(raw="<s>Is it good?"), scripted(raw="Is it good?")
    assert with_it == without and with_it["response"] == " Thursday"


@pytest.mark.parametrize("stop", [["day", "hur"], ["hur", "day"]])
def test_an_answer_is_cut_at_its_earliest_stop(scripted, stop):
    assert scripted(raw="When?", sampling_params={"stop": stop})["response"].strip() == "T"
    kept = scripted(raw="When?", sampling_params={"stop": stop, "include_stop_str_in_output": True})
    assert kept["response"].strip() == "Thur"


def test_a_message_that_the_template_drops_is_the_rows_error(scripted):
    with pytest.raises(RowError, match="Message 1, of the role system, cannot be honoured"):
        scripted(messages=[{"role": "system", "content": "Be brief."}, QUESTION])


def test_the_models_sampling_defaults_hold_where_a_request_has_none(scripted):
    def answers(**params):
        return {each["text"].strip() for each in scripted(raw="So!", sampling_params={"n": 30} | params)["responses"]}

    assert answers() == {"sure"} and answers(top_k=2, seed=0) == {"sure", "not"}


def test_an_unfinished_older_run_goes_on_under_its_rules(scripted):
    scores = scripted("Is it good?", choices="yes,no", scores=True, is_legacy=True)["scores"]
    assert scores["yes"] == pytest.approx(0.28, abs=0.001)
    doubled = scripted(raw="<s>Is it good?", is_legacy=True)
    assert doubled["prompt_tokens"] == scripted(raw="Is it good?")["prompt_tokens"] + 1
    assert scripted("Is it good?", system="Be brief.", is_legacy=True)["error"] is None


def test_a_system_message_that_the_template_drops_is_refused(tmp_path):
    with pytest.raises(raybatch.Refused, match="no place for a system message"):
        raybatch.build_processor(model=small_llama(tmp_path, "gpt2", NEWLINE), system="Be brief.")


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_scores_are_those_of_the_whole_conversation(tmp_path, kind, template):
    tokenizer, network = loaded(model := small_llama(tmp_path, kind, TEMPLATES[template]))
    chats = [[QUESTION, {"role": "assistant", "content": choice}] for choice in CHOICES]
    with engine_for(model, choices=CHOICES, scores=True) as ask:
        found = ask(QUESTION["content"])["scores"]
    assert found == scores_of(network, tokenizer.apply_chat_template(chats, return_dict=False))


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_raw_prompt_is_scored_and_continued_as_one_text(tmp_path, kind):
    tokenizer, network = loaded(model := small_llama(tmp_path, kind))
    with engine_for(model, max_tokens=8) as ask:
        for text in ("Is it good? Answer: ", "Answer:\n", "Answer:", "Is it", 'Is it "', "é "):
            whole = [[*tokenizer.encode(text + choice), tokenizer.eos_token_id] for choice in CHOICES]
            assert ask(text, choices=CHOICES, scores=True)["scores"] == scores_of(network, whole), text
            [ids] = network.generate(tokenizer(text, return_tensors="pt").input_ids, max_new_tokens=8)
            assert text + ask(text, temperature=0)["response"] == tokenizer.decode(ids, skip_special_tokens=True)
            assert ask(text, choices=CHOICES)["response"] in CHOICES
        assert ask("<s>Is it", temperature=0)["prompt_tokens"] == len(tokenizer.tokenize("<s>Is it"))


@pytest.mark.parametrize(
    "saved",
    [
        {"do_sample": False},
        {"do_sample": True, "top_k": 1, "temperature": 0.6},
        {"do_sample": False, "repetition_penalty": 5.0},
        {"do_sample": False, "suppress_tokens": list(range(3, 100))},
        {"do_sample": False, "bad_words_ids": [[token] for token in range(3, 100)]},
        {"do_sample": False, "eos_token_id": list(range(2, 100)), "min_new_tokens": 5},
    ],
    ids=lambda saved: list(saved)[-1],
)
def test_a_generation_config_gives_the_answer_of_generate(tmp_path, saved):
    tokenizer, network = loaded(model := small_llama(tmp_path, "gemma", **saved))
    prompt = tokenizer("Is it", return_tensors="pt").input_ids
    tokens = network.generate(prompt, max_new_tokens=30)[0, prompt.shape[1] :].tolist()
    with engine_for(model, max_tokens=30, sampling_params={"include_stop_str_in_output": True}) as ask:
        assert ask("Is it")["response"] == tokenizer.decode(tokens, skip_special_tokens=True)


def test_a_way_of_decoding_that_no_engine_has_is_refused_until_it_is_turned_off(tmp_path):
    model = small_llama(tmp_path, "gpt2", no_repeat_ngram_size=2)
    with pytest.raises(raybatch.Refused, match="no_repeat_ngram_size"):
        raybatch.build_processor(model=model)
    with pytest.raises(raybatch.Refused, match="max_new_tokens"):
        raybatch.build_processor(model=model, engine_kwargs={"override_generation_config": {"max_new_tokens": 9}})
    for off in ({"generation_config": "vllm"}, {"override_generation_config": {"no_repeat_ngram_size": None}}):
        raybatch.build_processor(model=model, engine_kwargs=off)


PROMPTS = {"prompts": {"query": "Is it ", "document": "Answer: "}}
DEFAULT_QUERY = {"prompts": {"query": "Is it ", "document": ""}, "default_prompt_name": "query"}
EXTRAS, READING, POOLING = "config_sentence_transformers", "sentence_bert_config", "1_Pooling/config"
SAVED_SETTINGS = {
    "an empty document prompt": {EXTRAS: DEFAULT_QUERY},
    "a default prompt alone": {EXTRAS: {"prompts": {"topic": "Is it "}, "default_prompt_name": "topic"}},
    "two prompts for documents": {EXTRAS: {"prompts": {"passage": "no ", "document": "yes "}}},
    "fewer dimensions": {EXTRAS: {"truncate_dim": 5}},
    "pooling without the prompt": {EXTRAS: PROMPTS, POOLING: {"include_prompt": False}},
    "two poolings": {POOLING: {"pooling_mode": ["max", "lasttoken"]}},
    "lower case": {EXTRAS: PROMPTS, READING: {"do_lower_case": True, "max_seq_length": 12}},
    "a length for queries": {READING: {"query_length": 6}},
    "a layer for each kind of text": {},
}


def small_embedder(folder, saved, has_router=False):
    torch.manual_seed(0)
    tokenizer = small_tokenizer("llama3")
    tokenizer.save_pretrained(folder / "bert")
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder / "bert")
    layers = [modules.Transformer(str(folder / "bert")), modules.Pooling(64)]
    if has_router:
        layers.append(modules.Router.for_query_document([modules.Dense(64, 8)], [modules.Dense(64, 8)]))
    SentenceTransformer(modules=[*layers, modules.Normalize()]).save(str(folder / "m"), create_model_card=False)
    for stem, values in saved.items():
        file = Path(folder / "m" / f"{stem}.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | values))
    return str(folder / "m")


def check_vectors(model, engine):
    reference = SentenceTransformer(model)
    encoders = {None: reference.encode, "query": reference.encode_query, "passage": reference.encode_document}
    size = choose(settings_of(model, task="embed", engine=engine)).embedding_size
    with engine_for(model, engine, {"max_model_len": 64}, task="embed", truncate=True) as ask:
        for kind, encode in encoders.items():
            for text in ("Thursday", " Is it GOOD? \n", "not sure " * 50):
                found = np.array(ask(text, input_type=kind)["embedding"])
                assert found == pytest.approx(encode(text), abs=1e-4) and size in (None, len(found)), (kind, text)
        with pytest.raises(RowError, match="too long"):
            ask("not sure " * 50, input_type="query", truncate=False)


@pytest.mark.parametrize("case", SAVED_SETTINGS)
def test_vectors_are_those_of_encode_encode_query_and_encode_document(tmp_path, case):
    check_vectors(small_embedder(tmp_path, SAVED_SETTINGS[case], not SAVED_SETTINGS[case]), "transformers")


@pytest.mark.vllm
@pytest.mark.release
def test_vllm_gives_those_vectors_or_refuses_the_model(tmp_path):
    saved = {EXTRAS: DEFAULT_QUERY | {"truncate_dim": 5}, READING: {"do_lower_case": True}}
    check_vectors(small_embedder(tmp_path / "plain", saved), "vllm")
    with pytest.raises(raybatch.Refused, match="query_length"):
        choose(settings_of(small_embedder(tmp_path, {READING: {"query_length": 6}}), task="embed", engine="vllm"))


def test_a_cache_misses_only_where_an_older_answer_may_differ(tmp_path):
    def is_shared(model, **fields):
        keys = set()
        for is_legacy in (True, False):
            settings = settings_of(model, cache=str(tmp_path / "cache"), **fields)
            settings.task.is_legacy = is_legacy
            item = Item(0, {"text": "Is it?"})
            item.request = settings.task.prepare(item)
            keys |= {(namespace_of(settings).name, each.key) for each in KeyMaker(settings).given_to([item])}
        return len(keys) == 1

    plain = small_llama(tmp_path / "plain", "gpt2")
    assert is_shared(plain, sampling_params={"stop": "a"}) and is_shared(small_embedder(tmp_path, {}), task="embed")
    assert not is_shared(plain, sampling_params={"stop": ["a", "b"]})
    assert not is_shared(plain, choices=CHOICES, scores=True)
    assert not is_shared(small_llama(tmp_path / "drops", "gpt2", NEWLINE))
    assert not is_shared(small_llama(tmp_path / "defaults", "gpt2", repetition_penalty=1.1))
    assert not any(is_shared(small_llama(tmp_path / kind, kind)) for kind in ("llama2", "llama3"))
    assert not is_shared(small_embedder(tmp_path / "query", {EXTRAS: DEFAULT_QUERY}), task="embed")


def test_a_script_for_ray_data_llm_runs_with_only_its_import_changed(tmp_path):
    from raybatch import build_llm_processor, build_processor, vLLMEngineProcessorConfig

    config = vLLMEngineProcessorConfig(
        model_source=small_llama(tmp_path, "llama3", TEMPLATES["ends in a special token"]),
        engine_kwargs={"enable_lora": False, "dtype": "half", "max_model_len": 128},
        batch_size=16,
        concurrency=1,
    )

    def preprocess(row):
        chat = [{"role": "system", "content": "Calculate."}, {"role": "user", "content": f"{row['id']} ** 3 = ?"}]
        return {"messages": chat, "sampling_params": {"temperature": 0.3, "max_tokens": 5, "detokenize": False}}

    build_llm_processor(config, preprocess)
    processor = build_processor(config, preprocess, postprocess=lambda row: {"answer": row["generated_text"]})
    rows = processor(ray.data.range(8)).materialize().take_all()
    assert len(rows) == 8 and all(isinstance(row["answer"], str) and row["error"] is None for row in rows)
