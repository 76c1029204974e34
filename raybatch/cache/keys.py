"""A request's key. Stored caches depend on these formulas, exactly as they are.

A key leaves max_tokens out, since an entry says which limits it serves. Equal requests that chance decides share a key,
and differ in their `Item.number`.
"""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import attrgetter

from raybatch import migrations
from raybatch.column_types import to_json
from raybatch.datatypes import Item, Request, Row, without_nulls
from raybatch.engines.contract import EngineSettings
from raybatch.errors import Refused, RowError
from raybatch.job.fields import ModelFields
from raybatch.job.fingerprint import settings_that_change_answers
from raybatch.models.adapters import AdapterResolver
from raybatch.models.pooling_models import IMAGE_CLASSIFIER
from raybatch.request import images, messages, sampling
from raybatch.runtime.credentials import redact

KEY_BYTES = 16
_IMAGES_AT_ONCE = 16


class KeyMaker:
    """For one job. `seed` is the job's, if its rows get their seeds from their requests."""

    def __init__(self, settings: EngineSettings, seed: int | None = None) -> None:
        job, self._seed = settings.job, seed
        self._may_be_random = bool(settings.predictor)
        self._image_input = "image" if settings.model.is_a(IMAGE_CLASSIFIER) else job.image_column
        self._finder = None if job.endpoint else AdapterResolver(settings.model, settings.task.input_folder)
        self._has_new_rules = migrations.uses_current_rules(settings)
        self._passes_urls_on = bool(job.endpoint)
        self._own_adapter, self._draw = job.lora, settings.task.step_context.draw if settings.task.step_context else 0
        self._adapters: dict[str, str | None] = {name: each.identity for name, each in settings.adapters.items()}
        self._last: tuple[Row, Row, hashlib.blake2b] | None = None  # most rows share the very objects of their settings

    def __getstate__(self) -> Row:
        return vars(self) | {"_last": None}

    def given_to(self, items: Iterable[Item]) -> Iterator[Item]:
        """A row whose image or adapter cannot be read gets no key, and so is neither looked up nor kept."""
        with ThreadPoolExecutor(_IMAGES_AT_ONCE) as pool:
            waiting: deque[Future[Item]] = deque()
            for item in items:
                request = item.request
                said = _plain_chat(request.messages) if request and request.messages else ""
                if request and not said and image_fields(request, self._image_input):
                    waiting.append(pool.submit(self._with_images, item))
                    if len(waiting) > _IMAGES_AT_ONCE:
                        yield waiting.popleft().result()
                    continue
                while waiting:  # the rows keep their order
                    yield waiting.popleft().result()
                self._give_key(item, said)
                yield item
            yield from (each.result() for each in waiting)

    def is_sampled(self, request: Request) -> bool:
        """Whether equal rows each need an answer of their own."""
        return self._may_be_random or not sampling.is_deterministic(request)

    def with_seeds(self, items: Iterable[Item]) -> Iterable[Item]:
        """For items that have their numbers."""
        return items if self._seed is None else map(self._seeded, items)

    def _seeded(self, item: Item) -> Item:
        if (request := item.request) and not sampling.is_greedy(request):
            sampling.seeded(request, self._seed, f"{item.key.hex()}:{item.number}" if item.key else item.position)
        return item

    def _with_images(self, item: Item) -> Item:
        """The engine gets the very bytes that were hashed, whatever becomes of the file meanwhile."""
        assert item.request
        places = image_fields(item.request, self._image_input)
        if self._passes_urls_on and any(
            isinstance(url := holder[name], str) and url.startswith(images.WEB_SCHEMES) for holder, name in places
        ):
            item.key = None  # only the server may fetch it, so nothing here knows what it shows
            return item
        try:
            pictures = [images.read(holder[name]) for holder, name in places]
        except RowError:
            item.key = None
            return item
        for (holder, name), data in zip(places, pictures, strict=True):
            holder[name] = hashlib.sha256(data).digest()
        self._give_key(item)
        for (holder, name), data in zip(places, pictures, strict=True):
            holder[name] = data
            item.size += len(data)
        return item

    def _give_key(self, item: Item, said: str = "") -> None:
        """A hook may give a row another request than when it was numbered. Its number could then be another row's."""
        request, numbered_as = item.request, item.key
        item.key = key = self._key(request, said) if request else None
        if request and key and numbered_as and not key.startswith(numbered_as) and self.is_sampled(request):
            item.key = None

    def _key(self, request: Request, said: str) -> bytes | None:
        name = request.adapter or self._own_adapter
        if (adapter := self._adapter(name) if name else "") is None:
            return None
        last = self._last
        if not (last and last[0] is request.sampling and last[1] is request.template_kwargs):
            last = self._last = request.sampling, request.template_kwargs, self._begun_with_settings(request)
        if said and not (request.values or adapter):
            text = said
        else:
            chat, inputs = list(map(_message, request.messages or ())), list(map(_in_order, request.inputs or ()))
            text = ascii((chat, request.prompt, inputs, request.values, adapter))
        digest = last[2].copy()
        digest.update(text.encode("utf-8", "surrogatepass"))
        return digest.digest()

    def _begun_with_settings(self, request: Request) -> hashlib.blake2b:
        is_greedy = sampling.is_greedy(request)
        left_out = ("max_tokens", "seed") if is_greedy else ("max_tokens",)
        params = {name: _whole(value) for name, value in request.sampling.items() if name not in left_out}
        seed = None if is_greedy or "seed" in params else self._seed
        text = ascii((_in_order(params), _in_order(request.template_kwargs), seed))
        text += f" {self._draw}" if self._draw and not sampling.is_deterministic(request) else ""
        text += migrations.cache_key_suffix(request.sampling) if self._has_new_rules else ""
        return hashlib.blake2b(text.encode(), digest_size=KEY_BYTES)

    def _adapter(self, name: str) -> str | None:
        if self._finder is None:  # the server knows it by this name
            return name
        if name not in self._adapters:
            try:
                self._adapters[name] = self._finder.find(name).identity
            except Refused:
                self._adapters[name] = None
        return self._adapters[name]


def image_fields(request: Request, image_input: str | None) -> list[tuple[Row, str]]:
    """Return each dict within a request that holds an image, with the image's key."""
    for message in request.messages or ():
        if type(message.get("content")) is list:
            return [(slot, "url") for slot in messages.image_entries(request.messages)]
    if not image_input:
        return []
    return [(each, image_input) for each in request.inputs or () if isinstance(each, dict) and image_input in each]


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _in_order(value: object) -> object:
    """Only the outermost keys. The order of a schema's properties, or of a tool's, changes the answer."""
    return tuple(sorted(value.items())) if isinstance(value, dict) else value


def _plain_chat(chat: list[Row]) -> str:
    """The usual request, several times as fast as by its repr. Empty for any other."""
    text = ""
    for message in chat:
        role, content = message["role"], message.get("content")
        if len(message) != 2 or type(content) is not str:
            return ""
        text += f"{len(role)} {len(content)} {role}{content}"
    return text


def _message(message: Row) -> object:
    content = message.get("content")
    return _in_order(message | {"content": list(map(_in_order, content))} if isinstance(content, list) else message)


VERSION = 1  # of keys and entries


@dataclass(frozen=True)
class Namespace:
    name: str
    about: Row = field(default_factory=dict)  # for people


def namespace_of(settings: EngineSettings) -> Namespace:
    job, model = settings.job, settings.model
    facts = {
        "model": [job.endpoint, model.source] if job.endpoint else model.identity,
        "fields": {name: value for name, value in job.given("direct").items() if name in ModelFields.model_fields},
        "engine": settings_that_change_answers(job, attrgetter("identity")),
        "predictor": settings.predictor and settings.predictor.identity,
        "reasons": settings.task.reasons,
        "chat template": settings.chat_template,
        "rules": migrations.cache_namespace_rules(settings),
    }
    name = f"v{VERSION}-{hashlib.sha256(to_json(without_nulls(facts))).hexdigest()[:32]}"
    about = {"model": model.source, "commit": model.commit, "endpoint": job.endpoint, "task": job.task}
    return Namespace(name, redact(without_nulls(about)))
