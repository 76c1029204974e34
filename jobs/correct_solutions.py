"""The program of correct-solutions.yaml."""

import asyncio
import re

SOLUTIONS = 8


def last_number(text):
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


async def program(row, llm):
    drafts = await asyncio.gather(*(llm.chat(row["question"]) for _ in range(SOLUTIONS)))
    complete = {draft.response for draft in drafts if draft.finish_reason == "stop"}
    correct = sorted(text for text in complete if last_number(text) == last_number(row["answer"]))
    question = {"role": "user", "content": row["question"]}
    return [{"messages": [question, {"role": "assistant", "content": text}]} for text in correct]
