"""scan_logits.cu, sample.cu, keep_samples.cu and named_logprobs.cu, against the NumPy sampler and float64."""

import numpy as np
import pytest

from cudarun import Sampling
from cudarun.cpu.sampler import sample
from cudarun.cuda.launchers.layout import padded
from cudarun.cuda.launchers.sampler import Sampler, mark_drafts
from cudarun.protocol import MAX_TOP_LOGPROBS, SAMPLE, SlotStart, Step, mask_words
from tests.kernels.buffers import POISON, assert_close, count_rows, get, is_poison, normal, put, put_rows

SMALL, PADDED, ODD, LARGE = (259, 259), (4100, 4001), (49155, 49152), (151936, 151669)  # all ids, drawn ids
PROMPT, GENERATED = np.int32([3, 9, 9, 200]), np.int32([9, 5, 5, 5, 258])
SETTINGS = [
    {},
    {"temperature": 1.0, "top_logprobs": 5},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "top_logprobs": MAX_TOP_LOGPROBS},
    {"temperature": 3.0, "top_k": 3},
    {"temperature": 2.0, "top_p": 0.3},
    {"temperature": 4.0, "min_p": 0.6},
    {"temperature": 5.0, "top_k": 10, "top_p": 0.45},
    {"temperature": 1e-4, "top_logprobs": 1},
    {"temperature": 1.0, "top_p": 1e-4},
    {"temperature": 1.0, "top_k": 2**31 - 1},
    {"temperature": 1.0, "min_p": 1.0},
    {
        "logit_bias": {9: 30.0, 5: 29.0},
        "repetition_penalty": 1.5,
        "frequency_penalty": 2.0,
        "top_logprobs": 2,
    },
]


class Batch:
    """Output i belongs to slot `count` - i, so slot 0 and the spare outputs have to stay untouched."""

    def __init__(self, kernels, sizes, settings, first_seed=0):
        self.kernels, (self.vocab, self.sampled) = kernels, sizes
        self.settings, self.count = [Sampling(**keywords) for keywords in settings], len(settings)
        self.sampler = Sampler(kernels, kernels.device.allocate, *sizes, self.count + 1, self.count + 2)
        self.slots = np.arange(self.count, 0, -1, dtype=np.int32)
        self.seeds = [(first_seed + i * 0x9E3779B97F4A7C17) % 2**64 for i in range(self.count)]
        self.generated = [GENERATED.tolist() for _ in settings]
        for slot, sampling, seed in zip(self.slots.tolist(), self.settings, self.seeds, strict=True):
            self.sampler.start(SlotStart(slot, sampling, seed, PROMPT, GENERATED))

    def run(self, logits, position=0, targets=SAMPLE, masks=None):
        """`masks` are by output."""
        kernels, sampler = self.kernels, self.sampler
        for buffer in (sampler.logits, sampler.last_samples, sampler._results, sampler._top_results):
            kernels.device.upload(buffer, np.full(buffer.nbytes, POISON, np.uint8))
        padding = [(0, 0), (0, padded(self.vocab) - self.vocab)]
        kernels.device.upload(sampler.logits, np.pad(logits, padding, constant_values=np.nan))
        requests = sampler.requests(self.slots, position + self.slots, targets, list(masks or {}))
        if masks:
            sampler.upload_masks(np.stack(list(masks.values())))
        outputs = count_rows(kernels, self.count, self.count + 2)
        sampler(put_rows(kernels, requests, self.count + 2), outputs, masked=bool(masks))
        result = sampler.download(requests, False)()
        kept = np.where(np.equal(targets, SAMPLE), result.tokens, -1)
        assert get(kernels, sampler.last_samples, np.int32).tolist() == [-1, *kept[::-1]]
        assert is_poison(get(kernels, sampler._results, np.uint8, self.count + 2, -1)[self.count :])
        return result

    def check(self, logits, position=0, masks=None):
        result = self.run(logits, position, masks=masks)
        logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64), 1, keepdims=True)
        for i, (sampling, token) in enumerate(zip(self.settings, result.tokens.tolist(), strict=True)):
            history = self.seeds[i], position + int(self.slots[i]), PROMPT, self.generated[i]
            assert token == sample(logits[i, : self.sampled], sampling, *history, (masks or {}).get(i)), (
                sampling
            )
            self.generated[i].append(token)
            top = result.top_logprobs.get(i, {})
            assert list(top) == np.argsort(-logits[i], kind="stable")[: sampling.top_logprobs].tolist()
            expected = logprobs[i, [token, *top]]
            assert_close(np.array([result.logprobs[i], *top.values()]), expected, 3e-6 + 3e-7 * -expected)
        return result


def random_logits(count, vocab, seed=0):
    return 3 * normal(np.random.default_rng(seed), count, vocab)


@pytest.mark.parametrize(("sizes", "count"), [(SMALL, 12), (PADDED, 12), (ODD, 5), (LARGE, 3)], ids=str)
def test_each_row_follows_its_own_settings(kernels, sizes, count):
    batch, logits = Batch(kernels, sizes, SETTINGS[:count]), random_logits(count, sizes[0])
    logits[0, sizes[1] - 1] = 20
    batch.check(logits)
    batch.check(logits - 1000, position=40_000)


@pytest.mark.parametrize(("sizes", "count"), [(SMALL, 12), (PADDED, 12), (LARGE, 3)], ids=str)
@pytest.mark.parametrize("allowed_count", [1, 5, 200])
def test_a_mask_bars_tokens_and_changes_no_logprob_and_no_neighbour(kernels, sizes, count, allowed_count):
    rng, logits = np.random.default_rng(allowed_count), random_logits(count, sizes[0])
    allowed = np.zeros((count, 32 * mask_words(sizes[1])), bool)
    allowed[:, sizes[1] - 1 :] = True  # the last token, and the spare bits after it
    for row in allowed:
        row[rng.integers(0, sizes[1], allowed_count - 1)] = True
    masks = dict(enumerate(np.packbits(allowed, axis=1, bitorder="little").view(np.int32)))
    del masks[1]
    masked = Batch(kernels, sizes, SETTINGS[:count]).check(logits, masks=masks)
    plain = Batch(kernels, sizes, SETTINGS[:count]).run(logits)
    assert all(allowed[output, masked.tokens[output]] for output in masks)
    assert masked.top_logprobs == plain.top_logprobs
    assert (masked.tokens[1], masked.logprobs[1]) == (plain.tokens[1], plain.logprobs[1])


@pytest.mark.parametrize("spread", [0, 0.4], ids=["all equal", "a few levels"])
def test_ties_go_to_the_lower_id(kernels, spread):
    logits = np.rint(spread * random_logits(len(SETTINGS), PADDED[0]))  # with zeros of both signs
    Batch(kernels, PADDED, SETTINGS[:7] + SETTINGS[8:]).check(logits[1:])


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 2}, {7, 100}),
        ({"top_p": 0.5}, {7, 100}),  # exactly the mass of two
        ({"top_p": 0.51}, {7, 100, 101}),
        ({"top_k": 2, "top_p": 0.5}, {7}),
        ({"min_p": 0.5}, {7, 100, 101, 258}),
    ],
    ids=str,
)
def test_a_filter_keeps_exactly_its_tokens(kernels, settings, kept):
    logits = np.full((24, SMALL[0]), -60, np.float32)
    logits[:, [7, 100, 101, 258]] = 0
    result = Batch(kernels, SMALL, [{"temperature": 1.0} | settings] * 24).check(logits)
    assert set(result.tokens.tolist()) == kept


def test_ids_beyond_the_tokenizer_count_in_the_softmax_but_are_never_drawn(kernels):
    logits = random_logits(7, PADDED[0])
    logits[:, PADDED[1] :] += 25
    result = Batch(kernels, PADDED, SETTINGS[:7]).check(logits)
    assert result.tokens.max() < PADDED[1] <= min(result.top_logprobs[1])


def test_penalties_count_the_prompt_the_output_and_each_new_sample(kernels):
    settings = [
        {"repetition_penalty": 1.4},
        {"presence_penalty": 1.1},
        {"frequency_penalty": 0.45},
        {"frequency_penalty": -0.3, "presence_penalty": 1.2, "logit_bias": {3: -5.0, 77: 0.8}},
        {"temperature": 0.5, "top_k": 4, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
    ] * 2
    logits = np.full((10, SMALL[0]), -30, np.float32)
    logits[:, [3, 9, 5, 200, 258, 40, 77]] = [4.0, 3.9, 3.83, 3.31, 3.17, 3.07, 2.63]
    logits[5:] -= 6  # a repeated token's negative score is multiplied
    batch = Batch(kernels, SMALL, settings)
    for position in range(6):
        batch.check(logits, position)


def test_a_slot_forgets_the_penalties_of_its_last_sequence(kernels):
    logits = random_logits(1, SMALL[0])
    best = int(logits.argmax())
    batch = Batch(kernels, SMALL, [{"logit_bias": {best: -100.0}}])
    for sampling in (Sampling(presence_penalty=50), Sampling(presence_penalty=50), Sampling()):
        batch.sampler.start(SlotStart(1, sampling, 0, PROMPT, PROMPT[:0]))
        assert batch.run(logits).tokens.tolist() == [best]


def test_scoring_a_token_gives_the_bits_of_drawing_it_and_keeps_no_sample(kernels):
    logits, settings = random_logits(4, PADDED[0]), [*SETTINGS[:3], {"presence_penalty": 50.0}]
    drawn, batch = Batch(kernels, PADDED, settings).check(logits), Batch(kernels, PADDED, settings)
    scored = batch.run(logits, targets=drawn.tokens)
    assert (scored.logprobs.tolist(), scored.top_logprobs) == (drawn.logprobs.tolist(), drawn.top_logprobs)
    assert batch.check(logits).tokens.tolist() == drawn.tokens.tolist()


@pytest.mark.parametrize("sizes", [PADDED, LARGE], ids=str)
def test_named_tokens_have_their_logprobs_over_the_whole_vocabulary(kernels, sizes):
    named = [[0, sizes[1] - 1], [], list(range(5, 4000, 100))]
    batch = Batch(kernels, sizes, [{"logprob_token_ids": ids} for ids in named])
    logits = random_logits(3, sizes[0])
    result = batch.run(logits)
    requests = batch.sampler.requests(batch.slots, batch.slots, SAMPLE)
    batch.sampler.report_named(requests, put(kernels, requests))(result)
    logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64), 1, keepdims=True)
    for output, ids in enumerate(named):
        expected = {token: logprobs[output, token] for token in ids}
        assert result.top_logprobs.get(output, {}) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("where", [0, PADDED[0] - 1, slice(None)], ids=["first", "last", "all"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_give_nan_and_a_valid_token(kernels, bad, where):
    logits = random_logits(4, PADDED[0])
    logits[:3, where] = bad
    result = Batch(kernels, PADDED, SETTINGS[:4]).run(logits)
    assert np.isnan(result.logprobs).tolist() == [True, True, True, False]
    assert ((result.tokens >= 0) & (result.tokens < PADDED[1])).all()


@pytest.mark.parametrize("accepted", [0, 2, 4])
def test_drafts_count_for_later_rows_and_only_accepted_samples_stay(kernels, accepted):
    """Every row has the same logits, so only the penalties make one sample differ from the last."""
    penalised = {"frequency_penalty": 0.7, "presence_penalty": 0.2, "repetition_penalty": 1.1}
    batch = Batch(kernels, (300, 300), [penalised] * 7)
    logits = np.tile(np.float32([0] * 20 + [3, 2.5, 1.6] + [0] * 277), (7, 1))
    plain = GENERATED.tolist()
    for position in range(5):
        plain.append(sample(logits[0], batch.settings[0], 0, position, PROMPT, plain))
    plain = plain[len(GENERATED) :]
    assert 1 < len(set(plain)) < 5
    # Slot 1 has a row alone, slot 2 has four drafts, and slot 3 ends a prompt.
    drafts = [token + (index == accepted) for index, token in enumerate(plain[:4])]
    slots, tokens, rows = np.int32([1, 2, 2, 2, 2, 2, 3]), np.int32([-1, -1, *drafts, 9]), np.arange(7)
    step = Step([], [], [], slots, rows, tokens, rows, slots, np.full(7, SAMPLE), decode_rows=6)
    sampler, requests = batch.sampler, batch.sampler.requests(slots, rows, step.output_targets)
    mark_drafts(requests, step)
    kernels.device.upload(sampler.logits, np.pad(logits, [(0, 0), (0, padded(300) - 300)]))
    sampler(put_rows(kernels, requests, 9), count_rows(kernels, 7, 9), drafted=True)
    kept = plain[: accepted + 1]
    assert sampler.download(requests, False)().tokens[1 : accepted + 2].tolist() == kept
    assert get(kernels, sampler.last_samples, np.int32)[1:4].tolist() == [plain[0], kept[-1], plain[0]]
    for slot, samples in {1: plain[:1], 2: kept, 3: plain[:1], 4: []}.items():
        batch.generated[7 - slot] += samples
        counts = get(kernels, sampler._adjustments[slot], np.int32, -1, 2)[:, 1] // 2
        np.testing.assert_array_equal(counts, np.bincount(batch.generated[7 - slot], minlength=len(counts)))


def test_in_a_step_with_drafts_every_other_sequence_keeps_its_sample_unless_it_scores(kernels):
    """More outputs than a thread block has. Each row's token is also the sample before it, but no draft."""
    count, best = 130, 20
    sampler = Batch(kernels, (300, 300), [{}] * count).sampler
    slots, rows = np.int32([1, *range(1, count)]), np.arange(count)
    targets = np.where(slots == count - 1, 7, SAMPLE)
    step = Step([], [], [], slots, rows, np.full(count, best), rows, slots, targets, decode_rows=3)
    requests = sampler.requests(slots, rows, targets)
    mark_drafts(requests, step)
    kernels.device.upload(sampler.logits, np.eye(padded(300), dtype=np.float32)[[best] * count])
    kernels.device.upload(sampler.last_samples, np.full(count + 1, -1, np.int32))
    sampler(put(kernels, requests), count_rows(kernels, count, count), drafted=True)
    assert get(kernels, sampler.last_samples, np.int32).tolist() == [-1, *[best] * (count - 2), -1, -1]
