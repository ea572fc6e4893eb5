"""The engine thread, which runs the model, and the interface through which HTTP handlers submit work to it.

A decode step loads all the weights, regardless of the batch size. So sequences are added to the running batch
on arrival and removed on completion (continuous batching). Other tasks, such as embeddings, run between steps.
"""

import asyncio
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from minigpt.api import Model
from minigpt.generation.request import Request
from minigpt.server.request_group import EngineOutput, RequestGroup
from minigpt.server.responses import APIError, convert_exception

log = logging.getLogger("minigpt")

FLUSH_INTERVAL_SECONDS = 0.02  # waking the event loop and the client for every token would slow a fast model


class Engine:
    def __init__(self, model: Model, slot_count: int, queue_size: int) -> None:
        self.scheduler = model.create_scheduler(slot_count, model.config.n_positions)
        self.scheduler.runner.cache.disable_huge_pages()
        self.capacity = slot_count + queue_size  # the maximum of `sequence_count`
        self.sequence_count = 0  # running or waiting
        self._command_queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None stops the thread
        self._groups: list[RequestGroup] = []
        self._pending_outputs: list[tuple[RequestGroup, EngineOutput]] = []
        self._last_flush_time = 0.0
        self._pending_tasks: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    # These methods run in the event loop.

    @contextmanager
    def start_thread(self) -> Iterator[None]:
        """Start the engine thread, and stop it when the context exits."""
        self._event_loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._run_loop, name="engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._command_queue.put(None)
            thread.join()

    @contextmanager
    def submit_requests(self, requests: list[Request], stream: bool) -> Iterator[RequestGroup]:
        """Schedule `requests`, and abort the unfinished ones when the context exits."""
        with self._reserve_capacity(len(requests)):
            group = RequestGroup(requests, stream)
            self._command_queue.put(partial(self._add_group, group))
            try:
                yield group
            finally:
                self._command_queue.put(partial(self._abort_group, group))

    async def submit_task[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Run `function(*arguments)` on the engine thread, unless the caller is cancelled before it starts."""
        with self._reserve_capacity(1):
            future: Future[T] = Future()
            self._command_queue.put(partial(self._pending_tasks.append, (partial(function, *arguments), future)))
            return await asyncio.wrap_future(future)

    def abort_requests(self) -> None:
        """Fail every running or waiting request with status 503."""
        error = APIError("the server is shutting down", status=503)
        self._command_queue.put(lambda: self._fail_groups(self._groups, error))

    @contextmanager
    def _reserve_capacity(self, count: int) -> Iterator[None]:
        if count > self.capacity:
            raise APIError(f"the request has {count} sequences, but the server's capacity is {self.capacity}", "n")
        if self.sequence_count + count > self.capacity:
            usage = f"{self.sequence_count} of {self.capacity} sequences running or waiting"
            raise APIError(f"the queue is full, with {usage}: retry later", status=429, code="queue_full")
        self.sequence_count += count
        try:
            yield
        finally:
            self.sequence_count -= count

    # These methods run on the engine thread.

    def _run_loop(self) -> None:
        while True:
            while not (self._groups or self._pending_tasks) or not self._command_queue.empty():
                if (command := self._command_queue.get()) is None:
                    return
                command()
            if self._pending_tasks:
                _run_task(*self._pending_tasks.popleft())
            if self._groups:
                self._run_step()

    def _add_group(self, group: RequestGroup) -> None:
        self._groups.append(group)
        for request in group.requests:
            self.scheduler.add_request(request)

    def _abort_group(self, group: RequestGroup) -> None:
        if group in self._groups:
            self._groups.remove(group)
            for request in group.requests:
                self.scheduler.abort_request(request)
            self._flush_outputs()  # there may be no later step to flush them

    def _run_step(self) -> None:
        try:
            if self.scheduler.has_requests:
                self.scheduler.step()
        except Exception as error:  # the running requests fail, and the waiting ones continue
            log.exception("a generation step failed")
            running = self.scheduler.running
            failed = [group for group in self._groups if any(request in running for request in group.requests)]
            self._fail_groups(failed or self._groups, convert_exception(error))
        self._pending_outputs += [(group, updates) for group in self._groups if (updates := group.collect_updates())]
        unfinished = [group for group in self._groups if not group.is_finished]
        if len(unfinished) < len(self._groups) or time.monotonic() > self._last_flush_time + FLUSH_INTERVAL_SECONDS:
            self._flush_outputs()
        self._groups = unfinished

    def _flush_outputs(self) -> None:
        if self._pending_outputs:
            self._event_loop.call_soon_threadsafe(_enqueue_outputs, self._pending_outputs)
            self._pending_outputs, self._last_flush_time = [], time.monotonic()

    def _fail_groups(self, groups: list[RequestGroup], error: APIError) -> None:
        self._pending_outputs += [(group, error) for group in groups]
        self._flush_outputs()
        for group in list(groups):
            self._abort_group(group)


def _enqueue_outputs(outputs: list[tuple[RequestGroup, EngineOutput]]) -> None:
    for group, output in outputs:
        group.output_queue.put_nowait(output)


def _run_task[T](function: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
