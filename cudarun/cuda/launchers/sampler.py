"""Each slot's sampling state on the device, and the launcher of the sampling kernels."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.layout import WARP_LANES, Rows, padded
from cudarun.cuda.launchers.work_lists import enumerate_runs, find_runs
from cudarun.protocol import (
    GREEDY_BELOW,
    MAX_TOP_LOGPROBS,
    Ints,
    SlotStart,
    Step,
    StepResult,
    mask_words,
    max_decode_rows,
)
from cudarun.sampling import MAX_NAMED_TOKENS

# The structs of sampling.cuh.
_FLOAT_SETTINGS = ("top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_REQUEST_FIELDS = {
    **dict.fromkeys(("seed", "adjustments", "mask"), "u8"),
    **dict.fromkeys(("slot", "position", "target", "top_logprobs", "top_k"), "i4"),
    **dict.fromkeys(("temperature", *_FLOAT_SETTINGS), "f4"),
    **dict.fromkeys(("draft", "drafts", "named"), "i4"),
}
_REQUEST = np.dtype(list(_REQUEST_FIELDS.items()))
_ADJUSTMENT = np.dtype([("bias", "f4"), ("seen", "i4")])
_RESULT = np.dtype([("token", "i4"), ("logprob", "f4")])
_SEGMENT_TOKENS = 2048  # the logits that one thread block of scan_logits.cu summarises
_SUMMARY_BYTES = 24
_SAMPLE_WARPS = 32
_KEEP_THREADS = 128
_NAMED_BYTES = 4 * MAX_NAMED_TOKENS  # of one slot's named tokens, or one output's logprobs of them
REQUEST_BYTES = _REQUEST.itemsize

Requests = NDArray[Any]


def mark_drafts(requests: Requests, step: Step) -> None:
    """Tells each output of the decode rows which drafts it assumes. Those outputs come first."""
    count = np.count_nonzero(step.output_rows < step.decode_rows)
    _, lengths = find_runs(step.output_slots[:count])
    _, requests["drafts"][:count] = enumerate_runs(lengths)
    requests["draft"] = step.row_tokens[step.output_rows]


def _likeliest_first(pairs: list[tuple[int, float]]) -> dict[int, float]:
    return dict(sorted(pairs, key=lambda pair: (-pair[1], pair[0])))


class Sampler:
    def __init__(
        self, kernels: Kernels, allocate: Allocate, vocab: int, sampled_vocab: int, slots: int, outputs: int
    ) -> None:
        self._kernels, self._vocab = kernels, vocab
        self._constants = {
            "kVocab": vocab,
            "kSampledVocab": sampled_vocab,
            "kLogitWidth": padded(vocab),
            "kMaxTopLogprobs": MAX_TOP_LOGPROBS,
            "kSegmentTokens": _SEGMENT_TOKENS,
            "kSampleWarps": _SAMPLE_WARPS,
        }
        self.logits = allocate(outputs * padded(vocab) * 4)
        self.last_samples = allocate(slots * 4)
        self._summaries = allocate(outputs * ceil_div(vocab, _SEGMENT_TOKENS) * _SUMMARY_BYTES)
        self._results = allocate(outputs * _RESULT.itemsize)
        self._top_results = allocate(outputs * MAX_TOP_LOGPROBS * _RESULT.itemsize)
        self._named_tokens = allocate(slots * _NAMED_BYTES)
        self._named_logprobs = allocate(outputs * _NAMED_BYTES)
        self._named: dict[int, Collection[int]] = {}  # by slot, for those that name tokens
        self._mask_bytes = mask_words(sampled_vocab) * 4
        self._masks = allocate(max_decode_rows(slots) * self._mask_bytes)
        self._settings = np.zeros(slots, _REQUEST)
        self._adjustments: dict[int, Buffer] = {}  # by slot, from the first time that it needs them
        self.most_adjustment_bytes = slots * padded(vocab) * _ADJUSTMENT.itemsize

    def start(self, start: SlotStart) -> None:
        sampling = start.sampling
        settings = {
            "seed": start.seed,
            "adjustments": self._adjust(start),
            "slot": start.slot,
            "top_logprobs": sampling.top_logprobs,
            "top_k": min(sampling.top_k, self._vocab),
            "temperature": sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0,
            **{name: getattr(sampling, name) for name in _FLOAT_SETTINGS},
            "named": len(sampling.logprob_token_ids),
        }
        # Each step fills in the other fields.
        self._settings[start.slot] = tuple(settings.get(name, 0) for name in _REQUEST_FIELDS)
        self._named.pop(start.slot, None)
        if sampling.logprob_token_ids:
            self._named[start.slot] = sampling.logprob_token_ids
            row = self._named_tokens.region(start.slot * _NAMED_BYTES, _NAMED_BYTES)
            self._kernels.device.upload(row, np.array(list(sampling.logprob_token_ids), np.int32))

    def _adjust(self, start: SlotStart) -> int:
        """Uploads the slot's biases and token counts, if it uses any, and returns their address."""
        sampling, device = start.sampling, self._kernels.device
        penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
        if not sampling.logit_bias and penalties == (1, 0, 0):
            return 0
        adjustments = np.zeros(padded(self._vocab), _ADJUSTMENT)
        if sampling.logit_bias:
            adjustments["bias"][list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        adjustments["seen"][start.prompt] = 1
        np.add.at(adjustments["seen"], start.generated, 2)
        if start.slot not in self._adjustments:
            self._adjustments[start.slot] = device.allocate(adjustments.nbytes)
        device.upload(self._adjustments[start.slot], adjustments)
        return self._adjustments[start.slot].address

    def requests(self, slots: Ints, positions: Ints, targets: Ints, masked: Sequence[int] = ()) -> Requests:
        """The outputs in `masked` get the rows of `upload_masks`, in order."""
        requests = self._settings[slots]
        requests["position"], requests["target"] = positions, targets
        if masked:
            requests["mask"][masked] = self._masks.address + self._mask_bytes * np.arange(len(masked))
        return requests

    def upload_masks(self, masks: Ints) -> None:
        assert masks[0].nbytes == self._mask_bytes
        self._kernels.device.upload(self._masks, masks)

    def __call__(self, requests: Buffer, outputs: Rows, masked: bool = False, drafted: bool = False) -> None:
        constants = self._constants | {"kMasked": int(masked), "kDrafted": int(drafted)}
        self._kernels.launch(
            "scan_logits",
            constants,
            (ceil_div(self._vocab, _SEGMENT_TOKENS), outputs.capacity),
            _SEGMENT_TOKENS // 8,
            *(self._summaries, self.logits, requests, outputs.count),
            stage="sample",
        )
        self._kernels.launch(
            "sample",
            constants,
            (outputs.capacity, 1),
            _SAMPLE_WARPS * WARP_LANES,
            *(self._results, self._top_results, self.last_samples, self.logits, self._summaries),
            *(requests, outputs.count),
        )
        if drafted:
            self._kernels.launch(
                "keep_samples",
                constants | {"kThreads": _KEEP_THREADS},
                (ceil_div(outputs.capacity, _KEEP_THREADS), 1),
                _KEEP_THREADS,
                *(self.last_samples, self._results, requests, outputs.count),
                stage="sample",
            )

    def report_named(self, requests: Requests, on_device: Buffer) -> Callable[[StepResult], None] | None:
        """Queues the logprobs of named tokens, after the sampler. The function adds them to its result."""
        if not (self._named and requests["named"].any()):
            return None
        count, width = len(requests), int(requests["named"].max())
        self._kernels.launch(
            "named_logprobs",
            self._constants | {"kMasked": 0, "kDrafted": 0, "kMaxNamed": MAX_NAMED_TOKENS},
            (count, 1),
            WARP_LANES,
            *(self._named_logprobs, self._named_tokens, self.logits, self._summaries, on_device, width),
            overlap=False,
        )
        data = self._kernels.device.download(self._named_logprobs.region(0, count * width * 4))
        # The tokens are looked up now, because a slot may have another sequence by the time of `add`.
        named = [self._named.get(slot, ()) for slot in requests["slot"].tolist()]

        def add(result: StepResult) -> None:
            rows = data().view(np.float32).reshape(count, width)
            for index in np.flatnonzero(requests["named"]).tolist():
                pairs = zip(named[index], rows[index].tolist(), strict=False)
                result.top_logprobs[index] = _likeliest_first(
                    [*result.top_logprobs.get(index, {}).items(), *pairs]
                )

        return add

    def download(self, requests: Requests, keep_logits: bool) -> Callable[[], StepResult]:
        """Queues the copy of a step's results, and returns a function that waits for them."""
        count, wanted, vocab = len(requests), requests["top_logprobs"], self._vocab
        download = self._kernels.device.download
        top_bytes = count * MAX_TOP_LOGPROBS * _RESULT.itemsize
        top = download(self._top_results.region(0, top_bytes)) if wanted.any() else None
        logits = download(self.logits.region(0, count * padded(vocab) * 4)) if keep_logits else None
        results = download(self._results.region(0, count * _RESULT.itemsize))

        def collect() -> StepResult:
            samples = results().view(_RESULT)
            result = StepResult(samples["token"], samples["logprob"])
            if top:
                rows = top().view(_RESULT).reshape(count, MAX_TOP_LOGPROBS)
                for index in np.flatnonzero(wanted).tolist():
                    pairs = rows[index, : min(wanted[index], vocab)].tolist()
                    result.top_logprobs[index] = _likeliest_first(pairs)
            if logits:
                result.logits = logits().view(np.float32).reshape(count, padded(vocab))[:, :vocab]
            return result

        return collect
