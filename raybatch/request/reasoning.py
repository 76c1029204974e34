"""Separating a model's reasoning from its answer, by the two marks that enclose it. vLLM also has its own parsers."""

from collections.abc import Callable
from dataclasses import dataclass

from raybatch.datatypes import Answer, OnText, Request
from raybatch.models.chat_templates import ReasoningFormat

TAIL_TOKENS = 16  # of a prompt, which show whether its template has begun or ended the reasoning
_FINAL = "<|channel|>final<|message|>"
_TYPED = " <|constrain|>json"


@dataclass(frozen=True)
class ReasoningSplitter:
    """Separates the reasoning from the answers to one request."""

    start: str
    end: str
    has_begun: bool = False  # in the prompt
    is_expected: bool = False  # and so a constraint waits for its end

    @classmethod
    def of(
        cls, reasoning: ReasoningFormat | None, request: Request, prompt_tail: Callable[[], str]
    ) -> "ReasoningSplitter | None":
        """Return the splitter for a request, or None where the whole text is the answer."""
        if reasoning is None or request.messages is None:
            return None
        start, end = reasoning.marks
        tail = prompt_tail().rstrip()
        if request.template_kwargs.get("continue_final_message"):
            begun = str(request.messages[-1].get("content"))
            return cls(start, end, True, True) if begun.rfind(start) > begun.rfind(end) else None
        if tail.endswith(end):
            return None
        return cls(
            start,
            end,
            tail.endswith(start),
            tail.endswith(start) or reasoning.is_expected_with(request.template_kwargs),
        )

    def is_present_in(self, answer: Answer) -> bool:
        """True if an answer holds reasoning.

        A model that may think can also answer at once. Only one that stops by itself shows that it did.
        """
        is_marked = answer.text.lstrip().startswith(self.start) or (self.is_expected and self.end in answer.text)
        return self.has_begun or is_marked or (self.is_expected and answer.finish_reason == "length")

    def split(self, answer: Answer) -> Answer:
        """Move the reasoning out of an answer's text, and return the answer."""
        answer.text = self._canonical(answer.text)
        if self.is_present_in(answer):
            reasoning, _, text = answer.text.lstrip().removeprefix(self.start).partition(self.end)
            set_reasoning_and_text(answer, reasoning, text)
        return answer

    def streaming(self, on_text: OnText) -> OnText:
        """Wrap a callback for a growing text, so that it gets what is sure to be reasoning, or sure to follow it."""
        texts: dict[int, str] = {}
        shown: dict[tuple[int, bool], int] = {}

        def take(index: int, gained: str, is_reasoning: bool) -> None:
            texts[index] = texts.get(index, "") + gained
            for part, is_reasoning in zip(self._settled(texts[index]), (True, False), strict=True):
                if new := part[shown.get((index, is_reasoning), 0) :]:
                    shown[index, is_reasoning] = len(part)
                    on_text(index, new, is_reasoning)

        return take

    def _canonical(self, text: str) -> str:
        """Return the text with its marks in their usual form.

        gpt-oss may name its answer's type, and may begin with its answer.
        """
        if not self.end.endswith(_FINAL):
            return text
        text = text.replace(_FINAL.replace("final", f"final{_TYPED}"), _FINAL)
        return self.start + self.end + text.removeprefix(_FINAL) if text.startswith(_FINAL) else text

    def _settled(self, text: str) -> tuple[str, str]:
        """Return the reasoning and the answer, as far as later tokens cannot change them."""
        bare = (text := self._canonical(text)).lstrip()
        if self.start.startswith(bare):
            return "", ""
        if not (self.has_begun or bare.startswith(self.start) or (self.is_expected and self.end in text)):
            return "", "" if self.is_expected else text
        reasoning, has_ended, rest = bare.removeprefix(self.start).partition(self.end)
        return (
            reasoning if has_ended else reasoning[: -len(self.end) - len(_TYPED) * self.end.endswith(_FINAL)]
        ).strip(), rest.lstrip()


def set_reasoning_and_text(answer: Answer, reasoning: str | None, text: str | None) -> None:
    """Set an answer's reasoning and its text, without the blank space between them."""
    answer.reasoning = (reasoning or "").strip() or None
    answer.text = (text or "").lstrip()
