"""LoRA adapters: finding them, their place in a run, and the embedded engine. vLLM is in test_vllm_models.py."""

import asyncio
import itertools
import json
import shutil
import zipfile
from io import BytesIO
from pathlib import Path

import pytest

import raybatch
from raybatch import models
from raybatch.datatypes import Request
from raybatch.engines import embedded, vllm
from raybatch.engines.vllm import lora
from raybatch.models.adapters import AdapterResolver
from raybatch.remote.submission import pack
from tests.support import made_models
from tests.support.helpers import BASE_MODEL, CHAT_MODEL, numbered, read_rows, settings_of, write_jsonl
from tests.support.questions import QUESTIONS
from tests.test_resume import planned

pytestmark = [pytest.mark.slow, pytest.mark.model]
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    made_models.adapter(CHAT_MODEL, folder / "first")
    made_models.adapter(CHAT_MODEL, folder / "second", seed=1, r=32, lora_alpha=32, target_modules=["o_proj"])
    made_models.adapter(made_models.thinking_model(folder / "other"), folder / "misfit")
    made_models.adapter(BASE_MODEL, folder / "gpt2", target_modules=["c_attn"], fan_in_fan_out=True)
    return folder


def altered(source, target, **config):
    shutil.copytree(source, target)
    file = target / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return target


def with_peft(adapter, texts):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype="float32")
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    for text in texts:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        yield tokenizer.decode(tokens, skip_special_tokens=True)


def test_on_the_embedded_engine_each_row_gets_what_peft_gives_and_a_bad_adapter_fails_alone(made, local_ray, tmp_path):
    texts, names = QUESTIONS[1:4], ["first", None, "second"]
    expected = [list(with_peft(name and made / name, texts)) for name in names]
    assert len(set(map(tuple, expected))) == 3
    rows = [{"text": text, "adapter": name} for text in texts for name in names]
    rows += [{"text": "Hi", "adapter": name} for name in ("misfit", "./nowhere")]
    raybatch.run(
        write_jsonl(made / "in.jsonl", rows), tmp_path / "out.jsonl", model=CHAT_MODEL, lora_column="adapter", **GREEDY
    )
    *found, misfit, absent = read_rows(tmp_path / "out.jsonl")
    assert [[row["response"] for row in found[offset::3]] for offset in range(3)] == expected
    assert "made for another model" in misfit["error"] and "./nowhere" in absent["error"]

    engine = embedded.MODELS["generator"](settings_of(CHAT_MODEL, lora=made / "second")).start()
    result = asyncio.run(engine.answer(Request([{"role": "user", "content": texts[1]}], sampling=GREEDY)))
    asyncio.run(engine.close())
    assert result.answers[0].text == expected[2][1]


def test_a_bad_adapter_of_the_job_is_refused_before_ray_is_asked_for_anything(made, tmp_path, monkeypatch):
    monkeypatch.setattr("raybatch.runtime.cluster.connected", None)
    short = altered(made / "first", tmp_path / "short") / "adapter_model.safetensors"
    short.write_bytes(short.read_bytes()[:-9])
    bad = {
        tmp_path / "nowhere": "has no adapter_config.json",
        made / "misfit": "made for another model",
        made / "gpt2": "made for another model",
        short.parent: "cut short",
        altered(made / "first", tmp_path / "prefix", peft_type="PREFIX_TUNING"): "not a LoRA adapter",
        "no such/name": "Repo id",
    }
    for adapter, cause in bad.items():
        for start in (raybatch.run, raybatch.plan):
            with pytest.raises(raybatch.Refused, match=f"Cannot use the adapter.*{cause}"):
                start(numbered(tmp_path / "in.jsonl", 1), tmp_path / "out", model=CHAT_MODEL, lora=adapter)
    assert not (tmp_path / "out").exists()


def test_vllm_gets_room_for_the_rank_and_refuses_what_it_would_get_wrong(made, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "require", lambda *names: None)
    settings = settings_of(CHAT_MODEL, lora=made / "second")
    assert (
        lora.engine_kwargs_for(settings, {}).items()
        > {"enable_lora": True, "max_lora_rank": 32, "max_loras": 1}.items()
    )
    with pytest.raises(raybatch.Refused, match="its rank is 32, and max_lora_rank is 16"):
        lora.engine_kwargs_for(settings, {"max_lora_rank": 16})
    for name, value in {"use_dora": True, "alpha_pattern": {"q_proj": 4}}.items():
        with pytest.raises(raybatch.Refused, match="vLLM cannot honour"):
            vllm.MODELS["generator"](
                settings_of(CHAT_MODEL, lora=altered(made / "first", tmp_path / name, **{name: value}))
            )


@pytest.mark.parametrize("field", ["lora", "lora_column"])
def test_a_resume_is_refused_once_an_adapter_has_other_weights(made, tmp_path, field):
    own = shutil.copytree(made / "first", tmp_path / "own")
    source = write_jsonl(tmp_path / "rows.jsonl", [{"text": "Hi", "adapter": "own"}, {"text": "Ho", "adapter": None}])
    job = {"model": CHAT_MODEL, "input": source, field: own if field == "lora" else "adapter"}
    planned(tmp_path, **job)
    moved = {"lora": shutil.copytree(own, tmp_path / "moved")} if field == "lora" else {}
    assert planned(tmp_path, **job | moved).is_stored
    shutil.copytree(made / "second", own, dirs_exist_ok=True)
    with pytest.raises(raybatch.Refused, match=r"the adapter \S*own changed"):
        planned(tmp_path, **job)


def test_one_from_the_hub_stays_at_its_commit_and_an_outage_is_no_fault_of_a_row(made, tmp_path, monkeypatch):
    from huggingface_hub.errors import LocalEntryNotFoundError

    def download(name, file, revision):
        if name == "org/down":
            raise LocalEntryNotFoundError("no way to the hub")
        return tmp_path / (revision or "newer") / file

    finder = AdapterResolver(models.resolve(CHAT_MODEL))
    finder.find(str(shutil.copytree(made / "first", tmp_path / "older")))
    shutil.copytree(made / "second", tmp_path / "newer")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert [Path(finder.find("org/a", commit).local_source()).name for commit in (None, "older")] == ["newer", "older"]
    with pytest.raises(LocalEntryNotFoundError):
        finder.find("org/down")


def test_rows_of_one_adapter_go_together_and_are_never_merged_with_anothers(run, server, tmp_path):
    names = ["a", None, "b"] * 20
    source = write_jsonl(
        tmp_path / "in.jsonl", ({"text": f"row {n // 3}", "which": name} for n, name in enumerate(names))
    )
    server.answer = lambda body: body["model"]
    rows = run(source, lora_column="which", temperature=0, batch_size=1)
    assert [row["response"] for row in rows] == [name or "echo" for name in names]
    assert [name for name, _ in itertools.groupby(body["model"] for body in server.bodies)] == ["a", "echo", "b"]


def test_the_adapter_of_a_submitted_job_travels(made, tmp_path):
    (tmp_path / "job.yaml").write_text("input: in.jsonl\noutput: s3://b/out\nmodel: org/m\nlora: own\n")
    shutil.copytree(made / "first", numbered(tmp_path / "in.jsonl", 1).parent / "own")
    archive = zipfile.ZipFile(BytesIO(pack(str(tmp_path / "job.yaml"), {}).archive))
    folder = json.loads(archive.read("_raybatch/instructions.json"))["job"]["lora"]
    assert {f"{folder}/adapter_config.json", f"{folder}/adapter_model.safetensors"} <= set(archive.namelist())
