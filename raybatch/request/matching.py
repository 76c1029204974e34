"""Whether a whole text matches a regular expression or a grammar, for a server that may have ignored it."""

import functools
import re
from collections.abc import Callable

from raybatch.errors import RowError

Matcher = Callable[[str], bool]


@functools.lru_cache(256)
def regex_matcher(pattern: str) -> Matcher:
    """Return a function that says whether a whole text matches a regex, which a server may have ignored.

    Pydantic's engine is Rust's, whose syntax llguidance has too, and which takes linear time.
    """
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        return SchemaValidator(core_schema.str_schema(pattern=rf"\A(?:{pattern})\z")).isinstance_python
    except SchemaError:  # as for a lookahead, which some servers take
        try:
            compiled = re.compile(pattern)
        except re.error as error:
            raise RowError(f"The regex is not valid: {error}.") from None
        return lambda text: bool(compiled.fullmatch(text))


@functools.lru_cache(256)
def grammar_matcher(grammar: str) -> Matcher | None:
    """Return a function that says whether a whole text matches a grammar in llguidance's form.

    None if that needs a model's own tokenizer, as for a special token.
    """
    from llguidance import LLMatcher, LLTokenizer

    tokenizer = LLTokenizer("byte")
    start = LLMatcher(tokenizer, grammar, log_level=0)

    def matches(text: str) -> bool:
        matcher = start.deep_copy()
        return bool(matcher.consume_tokens(tokenizer.tokenize_str(text)) and matcher.is_accepting())

    return None if start.is_error() else matches
