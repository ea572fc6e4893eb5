"""The state that the engine thread shares with an HTTP handler: its sequences, and a queue of their outputs."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

from minigpt.generation.logprobs import TokenLogprobs
from minigpt.generation.request import Request
from minigpt.generation.settings import FinishReason
from minigpt.server.responses import APIError


class SequenceUpdate(NamedTuple):
    """The output of one sequence since its previous update."""

    choice_index: int
    text: str
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason | None


EngineOutput = list[SequenceUpdate] | APIError


class RequestGroup:
    """The sequences of one HTTP request. Only the engine thread accesses them until they finish."""

    def __init__(self, requests: list[Request], stream: bool) -> None:
        self.requests, self.stream = requests, stream
        self.output_queue: asyncio.Queue[EngineOutput] = asyncio.Queue()
        # For each unfinished choice, the numbers of text deltas and of log-probabilities already collected.
        self._offsets = dict.fromkeys(range(len(requests)), (0, 0))

    @property
    def is_finished(self) -> bool:
        return not self._offsets

    def collect_updates(self) -> list[SequenceUpdate]:
        """Return an update for each sequence that finished in this step or, when streaming, has new text."""
        updates = []
        for index, (text_offset, logprob_offset) in list(self._offsets.items()):
            request = self.requests[index]
            if request.is_finished or (self.stream and len(request.text_deltas) > text_offset):
                text = "".join(request.text_deltas[text_offset:])
                updates.append(SequenceUpdate(index, text, request.logprobs[logprob_offset:], request.finish_reason))
                self._offsets[index] = len(request.text_deltas), len(request.logprobs)
            if request.is_finished:
                del self._offsets[index]
        return updates

    async def __aiter__(self) -> AsyncIterator[list[SequenceUpdate]]:
        """Yield all the queued updates as one list, so that a slow client needs fewer socket writes."""
        unfinished_count = len(self.requests)
        while unfinished_count:
            updates: list[SequenceUpdate] = []
            while not updates or not self.output_queue.empty():
                output = await self.output_queue.get()
                if isinstance(output, APIError):
                    if updates:
                        yield updates
                    raise output
                updates += output
            unfinished_count -= sum(update.finish_reason is not None for update in updates)
            yield updates
