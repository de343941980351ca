"""What a client knows of conversations that the provider stores, so that a turn need not reserve a whole window."""

import threading
from collections import OrderedDict
from dataclasses import replace

from holdkeeper.llm.bounds import Bounds, Json, Kind, bounds_of

_MOST_REMEMBERED = 10_000


class Conversations:
    def __init__(self) -> None:
        self._turns: OrderedDict[str, Bounds] = OrderedDict()  # by the id of the reply, oldest first
        self._lock = threading.Lock()

    def remember(self, reply_id: str, bounds: Bounds, output_tokens: int) -> None:
        so_far = replace(bounds, earlier_tokens=bounds.earlier_tokens + bounds.text_tokens + output_tokens)
        with self._lock:
            self._turns[reply_id] = so_far
            if len(self._turns) > _MOST_REMEMBERED:
                self._turns.popitem(last=False)

    def bounds_of(self, kind: Kind, request: Json) -> Bounds:
        """Those of the request, with the earlier turns of its conversation."""
        match request:
            case {"previous_response_id": str(previous)} if before := self._turns.get(previous):
                bounds = bounds_of(kind, {**request, "previous_response_id": None})
            case {"thread": {"previous_message_id": str(previous)}} if before := self._turns.get(previous):
                own = bounds_of(kind, {**request, "thread": None})
                bounds = replace(  # a thread also keeps its tools and its cache
                    own,
                    rounds=max(own.rounds, before.rounds),
                    web_searches=max(own.web_searches, before.web_searches),
                    asks_to_cache=own.asks_to_cache or before.asks_to_cache,
                )
            case _:
                return bounds_of(kind, request)
        return replace(
            bounds,
            earlier_tokens=before.earlier_tokens,
            images=bounds.images + before.images,
            unseen_input=bounds.unseen_input or before.unseen_input,
        )
