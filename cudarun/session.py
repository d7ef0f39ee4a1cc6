"""A loaded model as the rest of the package sees it. `LLM` is its public face."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Generator
from dataclasses import replace
from queue import Empty, SimpleQueue

from cudarun.checkpoint import Checkpoint
from cudarun.display.tokens import decode_for_display
from cudarun.engine.engine import Engine
from cudarun.engine.request import Event, Request
from cudarun.engine.worker import Worker, raise_copy
from cudarun.progress import REFRESH_SECONDS, Progress
from cudarun.prompts import PromptReader
from cudarun.protocol import Runner, RunnerOptions, longest_context
from cudarun.results import Completion, Delta, set_decoded_tokens
from cudarun.text import Tokenizer


class Session:
    """A runner, the engine that drives it, and the worker thread that owns both.

    `reader` turns prompts into requests. `run` and `complete` submit them and wait; a caller that must
    not block gives them to `worker.submit` instead. Any thread may read `engine.failure` and
    `engine.counters()`. All other use of the engine or the runner belongs inside `worker.call`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        runner: Runner,
        options: RunnerOptions,
        prefix_cache: bool = True,
        speculate: bool = False,
    ) -> None:
        self.name = checkpoint.name
        self.config = checkpoint.config
        self.tokenizer = tokenizer
        self.options = replace(options, max_batch=runner.max_batch)
        self.runner = runner
        self.engine = Engine(runner, runner.max_batch, prefix_cache, speculate)
        self.worker = Worker(self.engine)
        # The worker holds no reference to the session, so dropping the session's last one closes it.
        weakref.finalize(self, self.worker.close)

        # The most tokens in one sequence: the setting, or what the KV cache can hold if that is less.
        self.context = longest_context(
            runner.max_pages - runner.state_pages, runner.window, options.max_context
        )
        eos_ids = self.config.eos_token_ids | (tokenizer.eos_token_ids if tokenizer else frozenset())
        self.reader = PromptReader(
            tokenizer, self.config.vocab_size, self.context, eos_ids, self.config.routing_shape
        )

    def complete(self, requests: list[Request]) -> list[Completion]:
        """Runs the requests to their end, and returns their completions in order."""
        for _ in self.run(requests):
            pass
        return [completion for request in requests for completion in request.completions]

    def run(self, requests: list[Request]) -> Generator[Delta, None, None]:
        """Submits the requests, and yields the deltas of those that stream until all have ended.

        Closing the generator early, or an error in one request, aborts those that are unfinished.
        """
        inbox: SimpleQueue[list[Event]] = SimpleQueue()
        unfinished = OrderedDict.fromkeys(requests)
        progress = Progress(requests)
        try:
            self.worker.submit(requests, inbox.put)
            while unfinished:
                events = []
                with contextlib.suppress(Empty):
                    events = inbox.get(timeout=REFRESH_SECONDS)
                for request, delta in events:
                    if delta:
                        yield delta
                    elif request.error:
                        raise_copy(request.error)
                    else:
                        del unfinished[request]
                        progress.end(request)
                        if not request.stream:
                            self._prepare_display(request)
                progress.refresh(unfinished)
        finally:
            if unfinished:
                self.worker.abort(list(unfinished))
            progress.close()

    def close(self) -> None:
        """Fails the requests that are running, and frees the device's memory."""
        self.worker.close()

    def _prepare_display(self, request: Request) -> None:
        """Decodes a finished request's tokens now, while the device works on the other requests."""
        for completion in request.completions:
            set_decoded_tokens(completion, decode_for_display(self.tokenizer, completion.token_ids))
