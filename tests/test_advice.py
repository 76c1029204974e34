"""`plan` and a run's summary say when another order within the prompt would save tokens."""

import random
import re

import pytest

import raybatch
from tests.support.helpers import read_rows, write_jsonl
from tests.support.stand_in import JOB, standing_in

RULES = "Answer in one word, and say so where the text does not tell. " * 12


@pytest.fixture
def source(tmp_path):
    rng = random.Random(0)
    documents = [f"{number}\n{rng.randbytes(600).hex()}" for number in range(20)]
    rows = [
        {"doc": each, "page": {"body": each}, "ask": rng.randbytes(40).hex()} for each in documents for _ in range(5)
    ]
    return write_jsonl(tmp_path / "in.jsonl", rng.sample(rows, len(rows)))


def advice(source, prompt, **fields):
    found = re.search(r"Moving (.+) to the front.* (\d+)%", str(raybatch.plan(source, prompt=prompt, **JOB, **fields)))
    return found and (found[1], int(found[2]))


def test_a_prompt_whose_fixed_text_is_in_front_gets_no_advice_whatever_its_length():
    rows = [{"text": letter * 30} for letter in "abcdefgh"]
    assert not [length for length in range(55, 65) if advice(rows, f"{'.' * length}{{{{ text }}}}")]


def test_the_saving_is_what_a_prefix_cache_would_gain(source):
    def computed(template):
        """By a cache of 64 characters to a block."""
        texts = [template.format(**row) for row in read_rows(source)]
        return len({text[: end + 64] for text in texts for end in range(0, len(text), 64)})

    before, after = computed("Q: {ask}\nText: {doc}"), computed("Text: {doc}\nQ: {ask}")
    characters = sum(len(f"Q: {row['ask']}\nText: {row['doc']}") for row in read_rows(source))
    what, percent = advice(source, "Q: {{ ask }}\nText: {{ doc }}")
    assert what == "{{ doc }}" and percent == pytest.approx(100 * 64 * (before - after) / characters, abs=2)


@pytest.mark.parametrize(
    ("prompt", "what"),
    [
        ("{{ ask }} {{ page.body | trim }}", "{{ page }}"),
        ("{% if ask %}{{ ask }}{% endif %} {{ DOC }}", "{{ DOC }}"),
        ("{{ ask }} " + RULES, "the template's fixed text"),
        ("{{ doc }} {{ ask }}", None),
        (RULES + "{{ ask }}", None),
        ("{{ ask * 20 }} {{ doc[:200] }}", None),
        ("No column", None),
    ],
)
def test_only_a_saving_of_a_fifth_is_told(source, prompt, what):
    found = advice(source, prompt, system="Be brief. " * 20)
    assert (found and found[0]) == what


@pytest.mark.slow
@pytest.mark.usefixtures("local_ray")
def test_a_run_says_what_the_plan_does_and_leaves_the_prompt_alone(source, tmp_path):
    prompt = "{{ ask }} {{ doc }}"
    with standing_in():
        done = raybatch.run(source, tmp_path / "out", prompt=prompt, **JOB)
    [note] = [each for each in raybatch.plan(source, prompt=prompt, **JOB).notes if "Moving" in each]
    assert note in str(done) and note in str(raybatch.status(tmp_path / "out"))
    assert all(row["response"].startswith(f"{row['ask']} {row['doc']}|") for row in read_rows(tmp_path / "out"))
