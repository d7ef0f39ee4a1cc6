"""Runs requests on a runner, one step at a time."""

from collections import deque
from dataclasses import replace
from math import isfinite

import numpy as np

from cudarun.engine.counters import Counters
from cudarun.engine.masks import build_masks
from cudarun.engine.outputs import Outputs, Scored
from cudarun.engine.pages import PagePool
from cudarun.engine.request import Event, Request, Sequence
from cudarun.engine.scheduler import Scheduler
from cudarun.errors import CheckpointError, CudarunError, DeviceError
from cudarun.protocol import MAX_STEPS_IN_FLIGHT, NoRoomError, Runner, StepResult
from cudarun.text.grammar import GrammarError


class Engine:
    """One thread at a time drives it; any thread may read `failure` and call `counters`.

    Every request that is added and not aborted gets exactly one event that ends it.
    """

    def __init__(
        self, runner: Runner, max_batch: int, prefix_cache: bool = True, speculate: bool = False
    ) -> None:
        self.failure: CudarunError | None = None  # why it will never run again
        self.suspension: CudarunError | None = None  # why it refuses requests for now
        self.runner = runner
        self._max_batch = max_batch
        self._prefix_cache = prefix_cache
        self._speculate = speculate
        self._counters = Counters()
        self.scheduler = self._new_scheduler(capacity=0)
        self._requests: set[Request] = set()
        self._constrained: set[Request] = set()  # while it is empty, no step looks for masks
        self._logging_experts: set[Request] = set()  # likewise
        self._in_flight: deque[Outputs] = deque()
        self._events: list[Event] = []

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._in_flight)

    def counters(self) -> Counters:
        scheduler = self.scheduler
        return replace(
            self._counters,
            waiting_sequences=len(scheduler.waiting),
            running_sequences=scheduler.running,
            held_pages=scheduler.pool.held,
            idle_pages=scheduler.pool.idle,
            allocated_pages=scheduler.pool.capacity,
        )

    def add(self, request: Request) -> None:
        self._requests.add(request)
        if request.rules:
            self._constrained.add(request)
        if request.experts:
            self._logging_experts.add(request)
        self._counters.requests += 1
        self._counters.prompt_tokens += len(request.prompt)
        try:
            if refusal := self.failure or self.suspension:
                self._fail(request, refusal)
            elif request.max_tokens:
                for sequence in request.unfinished.values():
                    self.scheduler.add(sequence)
            elif len(request.targets):
                self.scheduler.add(request.unfinished[0])
            else:
                self._finish_without_tokens(request)
        except Exception as error:
            self._fail(request, error)

    def abort(self, request: Request) -> None:
        """Drops a request, without an event. It may have ended already."""
        if request in self._requests:
            self._drop(request)
            self._counters.aborted_requests += 1

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def step(self, decode: bool = True) -> bool:
        """Tops up the steps in flight and collects the oldest. Returns False if nothing could run.

        With `decode` off, sequences stop after their first token, so prefill can be timed alone.
        An exception in one request's output fails that request. One in the work that they share fails
        every request and is raised, and a DeviceError fails all later requests too.
        """
        try:
            while self._may_schedule() and (plan := self.scheduler.schedule(decode)):
                outputs = plan.outputs
                if self._constrained:
                    outputs.mark_masked()
                if self._logging_experts:
                    outputs.mark_logged()
                self.runner.submit(plan.step())
                self._in_flight.append(outputs)
                self._counters.steps += 1
                if outputs.masked:
                    self._sample_with_masks(outputs)
                    return True
            if self._in_flight:
                self._receive(self._in_flight.popleft(), self.runner.collect())
                return True
            if self.scheduler.waiting and not self.scheduler.running:
                self._refuse(next(iter(self.scheduler.waiting)))
                return True
            return False
        except BaseException as error:
            self._recover(error)
            raise

    def free_cache(self) -> None:
        """Forgets every prefix, and frees the pages. Only while it is not busy."""
        assert not self.busy
        self.scheduler = self._new_scheduler(capacity=0)
        self.runner.free_pages()

    def forget_prefixes(self) -> None:
        """Keeps the pages' memory. Only while it is not busy."""
        assert not self.busy
        self.scheduler = self._new_scheduler(self.scheduler.pool.capacity)

    def close(self, reason: CudarunError) -> None:
        """Fails the requests, and all later ones, with `reason`."""
        self.failure = reason
        self._fail_all(reason)
        self.runner.close()

    def _may_schedule(self) -> bool:
        """Where a sequence stands after a draft is known only from that step's results."""
        in_flight = self._in_flight
        return len(in_flight) < MAX_STEPS_IN_FLIGHT and not (in_flight and in_flight[-1].drafts)

    def _sample_with_masks(self, outputs: Outputs) -> None:
        """Collects the tokens before a step, and builds its masks, while its forward pass runs."""
        rules = next(iter(outputs.masked.values())).request.rules
        assert rules is not None
        while self._in_flight[0] is not outputs:
            self._receive(self._in_flight.popleft(), self.runner.collect())
        constraints = outputs.constraints()
        self.runner.sample(build_masks(list(constraints.values()), rules.vocab_size))
        for output, constraint in constraints.items():
            if constraint and constraint.error:
                outputs.mask_errors[output] = constraint.error

    def _receive(self, outputs: Outputs, result: StepResult) -> None:
        for run in outputs.scored:
            if not run.sequence.ended:
                try:
                    self._receive_scores(run, result)
                except Exception as error:
                    self._fail(run.sequence.request, error)
        generated = 0
        tokens = result.tokens.tolist()
        for draft in outputs.drafts:
            if not draft.sequence.ended:
                accepted = draft.count_accepted(tokens)
                self.scheduler.settle(draft, accepted)
                outputs.disown_rejected(draft, accepted)
        if result.experts is not None:
            outputs.log_experts(result.experts)
        samples = zip(outputs.owners, tokens, result.logprobs.tolist(), strict=True)
        for output, (sequence, token, logprob) in enumerate(samples):
            if sequence is None or sequence.ended:  # it ended while this step was in flight
                continue
            if output in outputs.mask_errors:
                request = sequence.request
                self._fail(request, GrammarError(f"prompt {request.index}: {outputs.mask_errors[output]}"))
                continue
            if not isfinite(logprob):
                self._fail_as_not_finite(sequence.request)
                continue
            try:
                if sequence.top_logprobs is not None:
                    sequence.top_logprobs.append(result.top_logprobs[output])
                sequence.append(token, logprob)
                generated += 1
                if sequence.request.stream or sequence.finish_reason:
                    self._report(sequence)
            except Exception as error:
                self._fail(sequence.request, error)
        self._counters.generated_tokens += generated

    def _receive_scores(self, run: Scored, result: StepResult) -> None:
        request, logprobs = run.sequence.request, result.logprobs[run.outputs]
        if not np.isfinite(logprobs).all():
            self._fail_as_not_finite(request)
            return
        score, position = request.score, len(request.score.logprobs)
        score.logprobs += logprobs.tolist()
        if score.top_logprobs is not None:
            score.top_logprobs += [result.top_logprobs[i] for i in range(run.outputs.start, run.outputs.stop)]
        if request.logits is not None and result.logits is not None:
            request.logits[position : position + len(logprobs)] = result.logits[run.outputs]
        if not request.max_tokens and request.first_target + len(score.logprobs) == len(request.targets):
            self._finish_without_tokens(request)

    def _finish_without_tokens(self, request: Request) -> None:
        for sequence in list(request.unfinished.values()):
            sequence.finish("length")
            self._report(sequence)

    def _report(self, sequence: Sequence) -> None:
        request = sequence.request
        if request.stream:
            self._events.append((request, sequence.delta()))
        if sequence.finish_reason:
            self._end(sequence)
            if not request.unfinished:
                self._events.append((request, None))
                self._forget(request)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended, sequence.constraint = True, None
        self.scheduler.remove(sequence)
        del sequence.request.unfinished[sequence.index]

    def _drop(self, request: Request) -> None:
        for sequence in list(request.unfinished.values()):
            self._end(sequence)
        self._forget(request)

    def _forget(self, request: Request) -> None:
        self._requests.remove(request)
        self._constrained.discard(request)
        self._logging_experts.discard(request)

    def _fail(self, request: Request, error: BaseException) -> None:
        self._drop(request)
        request.error = error
        self._events.append((request, None))
        self._counters.failed_requests += 1

    def _fail_as_not_finite(self, request: Request) -> None:
        message = (
            "the logits are not finite: the weights are damaged, or this input overflows them "
            "(in int8, try weights='q8_0', which has a wider range)"
        )
        self._fail(request, CheckpointError(f"prompt {request.index}: {message}"))

    def _refuse(self, sequence: Sequence) -> None:
        """Fails a sequence that does not fit even alone, because another program has taken the memory."""
        request = sequence.request
        message = f"no memory is left for the KV cache of {len(sequence.tokens()):,} tokens"
        self._fail(request, DeviceError(f"prompt {request.index}: {message}; free some on the device"))

    def _fail_all(self, error: BaseException) -> None:
        """Starts a new scheduler too: the old one may have been interrupted halfway through a change."""
        self.scheduler = self._new_scheduler(self.scheduler.pool.capacity)
        self._in_flight.clear()
        for request in list(self._requests):
            request.unfinished.clear()
            self._fail(request, error)

    def _recover(self, error: BaseException) -> None:
        """Fails every request after a step has raised, and decides whether the model can go on.

        If the device no longer answers, only a new process helps. If it does, a DeviceError has
        another cause, such as a kernel that did not compile, and loading the model again is enough.
        """
        try:
            self.runner.reset()
        except Exception as cause:
            self.failure = DeviceError(f"the device has failed; restart the process ({cause})")
        else:
            if isinstance(error, DeviceError) and not isinstance(error, NoRoomError):
                self.failure = DeviceError(
                    f"this model has stopped; load it again, with no need to restart the process ({error})"
                )
        finally:
            self._fail_all(error)

    def _new_scheduler(self, capacity: int) -> Scheduler:
        pool = PagePool(self.runner, capacity)
        return Scheduler(
            self.runner, pool, self._max_batch, self._prefix_cache, self._speculate, self._counters
        )
