"""A runner whose outputs are hashes of what its pages really hold, and which asserts the protocol."""

from collections import deque
from contextlib import contextmanager
from itertools import groupby
from types import SimpleNamespace
from unittest import mock

import numpy as np
import tokenizers

from cudarun import LLM
from cudarun.engine import departures, snapshots
from cudarun.engine.pages import pages_for
from cudarun.engine.trails import pages_of
from cudarun.llm import session_of
from cudarun.protocol import (
    LAST_SAMPLE,
    MAX_STEPS_IN_FLIGHT,
    PAGE_TOKENS,
    SAMPLE,
    RunnerOptions,
    StepResult,
    mask_words,
    max_decode_rows,
)
from cudarun.sampling import Sampling, count_rivals
from cudarun.session import Session
from cudarun.step_costs import StepCosts
from cudarun.text import Tokenizer

EOS = 256  # after the 256 bytes
VOCAB = 260
NAN_TOKEN = 259  # a row with this token has logits that are not finite
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ tools or '' }}{{ tail }}"


def _cell(earlier, token):
    """What a position writes to its page, given the sum of all the cells before it."""
    return hash((earlier, token)) % 2**40


def _state(part, position, earlier):
    """One page of a recurrent state. It spoils every output if it is read as a page of positions."""
    return [part, position, earlier] + [-2] * (PAGE_TOKENS - 3)


def _logprob(cell, token):
    return -(hash((cell, token)) % 4096) / 256


def _experts(cells):
    """Of two layers and three ranks."""
    return (np.array(cells)[:, None, None] >> 5 * np.arange(6).reshape(2, 3) & 511).astype(np.int16)


def _top(cell, count):
    return {(cell + rank) % VOCAB: -float(rank) for rank in range(count)}


def _draw(cell, sampling, seed, prompt, generated):
    """An ASCII letter. As penalties do, it depends on what the slot was told of the sequence."""
    noise = seed if sampling.temperature else 0
    return ord("a") + hash((cell, noise, sum(prompt), len(generated), sum(generated))) % 26


def cells(tokens):
    found, earlier = [], 0
    for token in tokens:
        found.append(_cell(earlier, token))
        earlier += found[-1]
    return found


def expected_scores(prompt):
    return [_logprob(cell, token) for cell, token in zip(cells(prompt), prompt[1:], strict=False)]


def expected_experts(tokens):
    return _experts(cells(tokens[:-1])).tolist()


def expected_output(prompt, sampling, seed=0):
    """The tokens, logprobs and top logprobs of a sequence on its own, worked out without an engine."""
    history, tokens, logprobs, tops = cells(prompt), [], [], []
    while len(tokens) < sampling.max_tokens and not (tokens and tokens[-1] in sampling.stop_token_ids):
        tokens.append(_draw(history[-1], sampling, seed, prompt, tokens))
        logprobs.append(_logprob(history[-1], tokens[-1]))
        named = {token: _logprob(history[-1], token) for token in sampling.logprob_token_ids}
        tops.append(_top(history[-1], sampling.top_logprobs) | named)
        history.append(_cell(sum(history), tokens[-1]))
    return tokens, logprobs, tops if count_rivals(sampling) else None


def expected_tokens(prompt, max_tokens):
    return expected_output(list(prompt), Sampling(max_tokens=max_tokens))[0]


class FakeRunner:
    def __init__(
        self,
        max_batch=8,
        max_rows=256,
        max_outputs=32,
        max_pages=200,
        page_bytes=1,
        slab=1,
        reply=(),
        state_pages=0,
        window=None,
    ):
        self.window, self._stripes = window, {}
        self.state_pages, self._states = state_pages, {}
        self.max_batch, self.max_rows, self.max_outputs = max_batch, max_rows, max_outputs
        self.max_pages, self.page_bytes, self.slab = max_pages, page_bytes, slab
        self.obtainable_pages = max_pages
        self.reply = list(reply)  # the first tokens of every sequence, instead of hashes
        self.sampled_vocab = EOS + 1
        self.costs = StepCosts(fixed=1.0, per_row=0.01)
        self.before_submit = lambda step: None
        self.steps, self.in_flight_at_submit = [], []
        self.pages, self.closed = [], False
        self._tables, self._slots, self._results = {}, {}, deque()
        self._unsampled, self.calls = None, []

    @property
    def rows(self):
        return sum(len(step.row_slots) for step in self.steps)

    def grow(self, pages):
        assert pages <= self.max_pages
        while len(self.pages) < min(-(-pages // self.slab) * self.slab, self.obtainable_pages):
            self.pages.append([-1] * PAGE_TOKENS)
        return len(self.pages)

    def free_pages(self):
        assert not self._results
        self.pages.clear()

    def submit(self, step):
        assert not self.closed
        self.before_submit(step)
        self._check(step)
        self.steps.append(step)
        self.in_flight_at_submit.append(len(self._results))
        for start in step.starts:
            self._tables[start.slot], self._stripes[start.slot], self._states[start.slot] = {}, {}, None
            self._slots[start.slot] = SimpleNamespace(
                start=start, prompt=start.prompt.tolist(), generated=start.generated.tolist(), last=None
            )
        for source, destination in step.page_copies:
            self.pages[destination] = list(self.pages[source])
        for slot, index, page in step.page_table:
            assert 0 <= page < len(self.pages)
            self._tables[slot][index] = page
        for slot, index, pages in step.stripes:
            assert len(pages) == self.window.stripe_pages
            self._stripes[slot][index] = list(pages)
            self._stripes[slot].pop(index - self.window.most_stripes - pages_for(self.max_rows), None)
        for slot, pages in step.states:
            assert len(pages) == self.state_pages
            self._states[slot] = list(pages)
        self.calls.append("submit")
        if step.masked_outputs:
            self._unsampled = step, self._forward(step)
        else:
            self._results.append(self._outputs(step, self._forward(step), {}))

    def sample(self, masks):
        self.calls.append("sample")
        (step, row_cells), self._unsampled = self._unsampled, None
        assert masks.shape == (len(step.masked_outputs), mask_words(self.sampled_vocab))
        bits = np.unpackbits(masks.view(np.uint8), axis=1, count=self.sampled_vocab, bitorder="little")
        allowed = {output: np.flatnonzero(row) for output, row in zip(step.masked_outputs, bits, strict=True)}
        assert all(len(tokens) for tokens in allowed.values())
        self._results.append(self._outputs(step, row_cells, allowed))

    def collect(self):
        self.calls.append("collect")
        return self._results.popleft()

    def reset(self):
        self._results.clear()
        self._unsampled = None

    def close(self):
        self.closed = True

    def _check(self, step):
        assert self._unsampled is None
        assert all(step.output_targets[output] == SAMPLE for output in step.masked_outputs)
        assert len(self._results) < MAX_STEPS_IN_FLIGHT
        rows = step.row_slots, step.row_positions, step.row_tokens
        outputs = step.output_rows, step.output_slots, step.output_targets
        assert all(array.dtype == np.int32 for array in rows + outputs)
        assert 1 <= len(rows[0]) == len(rows[1]) == len(rows[2]) <= self.max_rows
        assert len(outputs[0]) == len(outputs[1]) == len(outputs[2]) <= self.max_outputs
        assert all(0 <= row < len(step.row_slots) for row in step.output_rows)
        started = [start.slot for start in step.starts]
        lone_rows = np.count_nonzero(np.bincount(step.row_slots[step.decode_rows :]) == 1)
        assert step.decode_rows + lone_rows <= max_decode_rows(self.max_batch)
        drawn = zip(*(array[step.output_targets == SAMPLE].tolist() for array in outputs[:2]), strict=True)
        sampling = []
        for slot, run in groupby(drawn, key=lambda output: output[1]):
            sampling.append(slot)
            if len(own := [row for row, _ in run]) > 1:  # drafts
                assert own == np.flatnonzero(step.row_slots == slot).tolist()
                assert own[-1] < step.decode_rows
        running = [slot for slot, _ in groupby(step.row_slots.tolist())]
        for slots in started, sampling, running:
            assert len(set(slots)) == len(slots)
            assert all(0 <= slot < self.max_batch for slot in slots)
        assigned = {page for _, _, page in step.page_table}
        assert assigned.isdisjoint(page for _, _, pages in step.stripes for page in pages)
        assert not (assigned and self.window and self.window.in_every_layer)
        if self.state_pages:  # a snapshot may be saved and restored in one step
            return
        assert not step.states
        destinations = [destination for _, destination in step.page_copies]
        assert len(set(destinations)) == len(destinations)
        assert set(destinations).isdisjoint(source for source, _ in step.page_copies)

    def _forward(self, step):
        """Each row's cell, or None for logits that are not finite."""
        found, readers, writers = [], {}, {}
        rows = zip(
            step.row_slots.tolist(), step.row_positions.tolist(), step.row_tokens.tolist(), strict=True
        )
        for slot, group in groupby(rows, key=lambda row: row[0]):
            _, positions, tokens = zip(*group, strict=True)
            assert positions == tuple(range(positions[0], positions[-1] + 1))
            window, indices = self.window, range(positions[-1] // PAGE_TOKENS + 1)
            table = [] if window and window.in_every_layer else [self._tables[slot][i] for i in indices]
            stripes = (
                {i: self._stripes[slot][i] for i in indices[window.first_page(positions[0]) :]}
                if window
                else {}
            )
            state = self._states[slot] if self.state_pages else []
            own = table + state + pages_of(stripes)
            assert len(set(own)) == len(own)
            for page in own:
                readers.setdefault(page, set()).add(slot)
            earlier = self._read_earlier(table, stripes, positions[0])
            for part, page in enumerate(state if positions[0] else []):
                assert self.pages[page] == _state(part, positions[0], earlier), "not this sequence's state"
            for position, token in zip(positions, tokens, strict=True):
                token = self._slots[slot].last if token == LAST_SAMPLE else token
                assert 0 <= token < VOCAB
                (index, offset), cell = divmod(position, PAGE_TOKENS), _cell(earlier, token)
                if table:
                    self.pages[table[index]][offset:], writers[table[index]] = [cell], slot
                for part, page in enumerate(stripes.get(index, ())):
                    self.pages[page][offset:], writers[page] = [(part, earlier, earlier + cell)], slot
                earlier += cell
                found.append(None if token == NAN_TOKEN else cell)
            for part, page in enumerate(state):
                self.pages[page], writers[page] = _state(part, positions[-1] + 1, earlier), slot
        assert all(readers[page] == {slot} for page, slot in writers.items()), "a shared page was written"
        return found

    def _read_earlier(self, table, stripes, position):
        """The sum of the cells before a position. A stripe's entry has the sums before and after its own.

        So without a table, a window has to reach the position before.
        """
        full, rest = divmod(position, PAGE_TOKENS)
        earlier = None if position else 0
        if table:
            earlier = sum(sum(self.pages[page]) for page in table[:full])
            earlier += sum(self.pages[table[full]][:rest])
        later = earlier
        for index in reversed(stripes):
            if count := min(max(position - index * PAGE_TOKENS, 0), PAGE_TOKENS):
                ends = [(self.pages[page][0], self.pages[page][count - 1]) for page in stripes[index]]
                (_, before, _), (_, _, after) = ends[0]
                for part, (first, last) in enumerate(ends):
                    assert (first[:2], last[::2]) == ((part, before), (part, after)), "not one stripe"
                assert later in (None, after), "not this sequence's stripe"
                earlier, later = after if earlier is None else earlier, before
        return earlier

    def _outputs(self, step, row_cells, allowed):
        count = len(step.output_rows)
        result = StepResult(np.zeros(count, np.int32), np.full(count, np.nan, np.float32))
        result.logits = np.zeros((count, VOCAB), np.float32) if step.keep_logits else None
        if step.keep_experts:
            result.experts = _experts([cell or 0 for cell in row_cells])
        sampled = {}  # by slot, its last row and what that drew
        for output, row in enumerate(step.output_rows.tolist()):
            cell, token = row_cells[row], int(step.output_targets[output])
            slot = self._slots[step.output_slots[output]]
            sampling = slot.start.sampling
            if sampled.get(slot.start.slot) not in (None, (row - 1, step.row_tokens[row])):
                result.tokens[output] = max(step.row_tokens[min(row + 1, len(row_cells) - 1)], 0)
                continue  # after a wrong draft: no logprob, and a token that seems to confirm the next
            if token == SAMPLE:
                scripted = self.reply[len(slot.generated) :]
                drawn = _draw(cell or 0, sampling, slot.start.seed, slot.prompt, slot.generated)
                token = scripted[0] if scripted else drawn
                if output in allowed and token not in allowed[output]:
                    token = int(allowed[output][drawn % len(allowed[output])])
                slot.last = token
                slot.generated.append(token)
                sampled[slot.start.slot] = row, token
            result.tokens[output] = token
            if cell is not None:
                result.logprobs[output] = _logprob(cell, token)
                if sampling.top_logprobs:
                    result.top_logprobs[output] = _top(cell, sampling.top_logprobs)
                for named in sampling.logprob_token_ids:
                    result.top_logprobs.setdefault(output, {})[named] = _logprob(cell, named)
                if step.keep_logits:
                    result.logits[output] = cell % 4096
        return result


def byte_backend():
    """A tokenizer whose ids are the bytes of UTF-8, then EOS."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<eos>"])
    return backend


def fake_llm(
    runner=None,
    *,
    max_context=1024,
    prefix_cache=True,
    text=True,
    bos_ids=(),
    config_eos=(),
    template=TEMPLATE,
    added_tokens=(),
    speculate=False,
):
    """An LLM over a fake runner, with a tokenizer of bytes."""
    runner = runner or FakeRunner()
    config = SimpleNamespace(vocab_size=VOCAB, eos_token_ids=frozenset(config_eos), routing_shape=(2, 3))
    backend = byte_backend()
    backend.add_tokens(list(added_tokens))
    tokenizer = Tokenizer(backend, bos_ids=bos_ids, eos_token_ids=[EOS], templates={"default": template})
    runner.sampled_vocab = tokenizer.vocab_size
    options = RunnerOptions(
        max_context=max_context, max_batch=runner.max_batch, sampled_vocab=tokenizer.vocab_size
    )
    checkpoint = SimpleNamespace(name="fake", config=config)
    return LLM(Session(checkpoint, tokenizer if text else None, runner, options, prefix_cache, speculate))


@contextmanager
def frequent_snapshots():
    """A context in which even short sequences save their recurrent states."""
    with (
        mock.patch.object(snapshots, "SNAPSHOT_GAP", PAGE_TOKENS),
        mock.patch.object(departures, "PROMPT_TAIL", 2),
    ):
        yield


def settled(llm):
    """The counters, once the engine has nothing left to do."""
    return session_of(llm).worker.call(lambda engine: engine.counters())
