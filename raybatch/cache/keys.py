"""A request's key. Stored caches depend on these formulas, exactly as they are.

A key leaves max_tokens out, since an entry says which limits it serves. Equal requests that chance decides share a key,
and differ in their `Item.number`.
"""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from raybatch.engines.contract import Settings
from raybatch.errors import Refused, RowError
from raybatch.models.adapters import Finder
from raybatch.models.scoring import IMAGE_CLASSIFIER
from raybatch.records import Item, Request, Row, in_lots
from raybatch.request import images, messages, sampling

KEY_BYTES = 16
_IMAGES_AT_ONCE = 16


class Keys:
    """For one job. `seed` is the job's, if its rows get their seeds from their requests."""

    def __init__(self, settings: Settings, seed: int | None = None) -> None:
        job, self._seed = settings.job, seed
        self._may_be_random = bool(settings.predictor)
        self._image_input = "image" if settings.model.is_a(IMAGE_CLASSIFIER) else job.image_column
        self._finder = None if job.endpoint else Finder(settings.model, settings.task.input_folder)
        self._own_adapter = job.lora
        self._adapters: dict[str, str | None] = {name: each.identity for name, each in settings.adapters.items()}
        self._last: tuple[Row, Row, str] | None = None  # most rows share the very objects of their settings

    def given_to(self, items: Iterable[Item]) -> Iterator[Item]:
        """A row whose image or adapter cannot be read gets no key, and so is neither looked up nor kept."""
        with ThreadPoolExecutor(_IMAGES_AT_ONCE) as pool:
            for some in in_lots(items, lambda item: 0, 1, _IMAGES_AT_ONCE):
                with_images = []
                for item in some:
                    if request := item.request:
                        if self._image_places(request):
                            with_images.append(item)
                        else:
                            item.key = self._key(request)
                if with_images:
                    list(pool.map(self._key_with_images, with_images))
                yield from some

    def is_sampled(self, request: Request) -> bool:
        """Whether equal rows each need an answer of their own."""
        return self._may_be_random or not sampling.is_determined(request)

    def with_seeds(self, items: Iterable[Item]) -> Iterator[Item]:
        """For items that have their numbers."""
        for item in items:
            if (request := item.request) and self._seed is not None and not sampling.is_greedy(request):
                sampling.seeded(request, self._seed, f"{item.key.hex()}:{item.number}" if item.key else item.position)
            yield item

    def _image_places(self, request: Request) -> list[tuple[Row, str]]:
        if request.messages:
            return [(slot, "url") for slot in messages.image_slots(request.messages)]
        name = self._image_input
        return (
            [(each, name) for each in request.inputs or () if isinstance(each, dict) and name in each] if name else []
        )

    def _key_with_images(self, item: Item) -> None:
        """The engine gets the very bytes that were hashed, whatever becomes of the file meanwhile."""
        assert item.request
        places = self._image_places(item.request)
        with suppress(RowError):
            pictures = [images.read(holder[name]) for holder, name in places]
            for (holder, name), data in zip(places, pictures, strict=True):
                holder[name] = hashlib.sha256(data).digest()
            item.key = self._key(item.request)
            for (holder, name), data in zip(places, pictures, strict=True):
                holder[name] = data
                item.size += len(data)

    def _key(self, request: Request) -> bytes | None:
        name = request.adapter or self._own_adapter
        if (adapter := self._adapter(name) if name else "") is None:
            return None
        chat = list(map(_plain_message, request.messages)) if request.messages else None
        inputs = request.inputs and list(map(_in_order, request.inputs))
        text = self._settings(request) + ascii((chat, request.prompt, inputs, request.values, adapter))
        return hashlib.blake2b(text.encode(), digest_size=KEY_BYTES).digest()

    def _settings(self, request: Request) -> str:
        last = self._last
        if not (last and last[0] is request.sampling and last[1] is request.template_kwargs):
            is_greedy = sampling.is_greedy(request)
            left_out = ("max_tokens", "seed") if is_greedy else ("max_tokens",)
            params = {name: _whole(value) for name, value in request.sampling.items() if name not in left_out}
            seed = None if is_greedy or "seed" in params else self._seed
            text = ascii((_in_order(params), _in_order(request.template_kwargs), seed))
            last = self._last = request.sampling, request.template_kwargs, text
        return last[2]

    def _adapter(self, name: str) -> str | None:
        if self._finder is None:  # the server knows it by this name
            return name
        if name not in self._adapters:
            try:
                self._adapters[name] = self._finder.find(name).identity
            except Refused:
                self._adapters[name] = None
        return self._adapters[name]


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _in_order(value: object) -> object:
    """Only the outermost keys. The order of a schema's properties, or of a tool's, changes the answer."""
    return tuple(sorted(value.items())) if isinstance(value, dict) else value


def _plain_message(message: Row) -> object:
    content = message.get("content")
    if isinstance(content, list):
        return _in_order(message | {"content": list(map(_in_order, content))})
    return (message["role"], content) if len(message) == 2 and content is not None else _in_order(message)
