"""Prompts of mixed lengths. As a program, it prints what vllm.LLM.chat answers to them."""

import json
import os
import sys

QUESTIONS = [
    "What is the capital of France?",
    "Say yes.",
    "Write a long story about a lighthouse keeper who finds a map in a bottle, and then sails north.",
    "Is 7 a prime number? Answer in one word.",
    "Traduis en anglais : où est la bibliothèque ?",
    "Summarise: " + "The printer on the third floor jams whenever it prints on both sides. " * 6,
    "Name a colour.",
    "What is 2 + 2?",
]
MAX_TOKENS = 20
QUICK_START = {"max_model_len": 256, "max_num_batched_tokens": 256}  # vLLM warms up on a full batch


def one_at_a_time(name):
    """What transformers answers: the text, its tokens, and the length of the prompt."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        if tokenizer.chat_template:
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(question, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[0, length:].tolist()
        yield [tokenizer.decode(tokens, skip_special_tokens=True), tokens, length]


if __name__ == "__main__":
    os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    model, commit, target = sys.argv[1:]
    outputs = LLM(model, revision=commit, dtype="float32", enforce_eager=True, **QUICK_START).chat(
        [[{"role": "user", "content": question}] for question in QUESTIONS],
        SamplingParams(temperature=0, max_tokens=MAX_TOKENS),
    )
    firsts = [(each.outputs[0], len(each.prompt_token_ids)) for each in outputs]
    with open(target, "w") as file:
        json.dump([[first.text, first.finish_reason, length, len(first.token_ids)] for first, length in firsts], file)
