"""`score` with continuations, and `free_cache`."""

import pytest
import tokenizers

from cudarun import RequestError, continuations
from cudarun.text import Tokenizer
from cudarun.text.continuation import encode_continuation
from tests.engine.fake_runner import EOS, FakeRunner, expected_scores, expected_tokens, fake_llm, settled
from tests.engine.test_scheduler import ids

ENDINGS = [ids(length, length) for length in (5, 1, 70, 2, 64, 9)]
ROWS = sum(map(len, ENDINGS))  # each has the context's last row, and none for its own last token


def check_scores(llm, context):
    scores = llm.score(context, top_logprobs=2, continuations=ENDINGS)
    assert [score.token_ids for score in scores] == ENDINGS
    for score, ending in zip(scores, ENDINGS, strict=True):
        assert score.logprobs == expected_scores(context + ending)[-len(ending) :]
        assert [len(top) for top in score.top_logprobs] == [2] * len(ending)


@pytest.mark.parametrize("state_pages", [0, 2])
@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize("length", [1, 2, 64, 65, 700])
def test_a_context_is_computed_once(length, prefix_cache, state_pages):
    runner = FakeRunner(state_pages=state_pages)
    check_scores(fake_llm(runner, prefix_cache=prefix_cache), ids(length))
    assert runner.rows == length - 1 + ROWS


@pytest.mark.parametrize("state_pages", [0, 2])
def test_continuations_beyond_the_batch_recompute_only_the_last_page_of_their_context(state_pages):
    runner = FakeRunner(max_batch=3, max_outputs=200, state_pages=state_pages)
    check_scores(fake_llm(runner, prefix_cache=False), ids(700))
    assert runner.rows == 699 + ROWS + 699 % 64


@pytest.mark.parametrize("state_pages", [0, 2])
@pytest.mark.parametrize(("prefix_cache", "cached"), [(True, 640), (False, 0)])
def test_a_later_call_finds_the_context_in_the_cache_unless_it_is_off(prefix_cache, cached, state_pages):
    llm = fake_llm(FakeRunner(state_pages=state_pages), prefix_cache=prefix_cache)
    for _ in range(2):
        check_scores(llm, ids(700))
    assert settled(llm).cached_tokens == cached


def test_a_text_continues_without_bos():
    llm = fake_llm(bos_ids=[EOS])
    (whole,) = llm.score("ab cd")
    for given in " cd", [" cd"], list(b" cd"), [list(b" cd")]:
        (score,) = llm.score("ab", continuations=given)
        assert (score.token_ids, score.logprobs) == (list(b" cd"), whole.logprobs[-3:])
    assert llm.score("ab", continuations=[]) == []


def test_a_text_continues_without_the_space_that_sentencepiece_puts_first():
    vocab = {"▁": 0, "a": 1, "▁a": 2, "\n": 3, "\n\n": 4}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a"), ("\n", "\n")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    tokenizer = Tokenizer(backend)
    assert tokenizer.encode("a") == [2]
    assert [encode_continuation(tokenizer, text) for text in ("a", " a")] == [[1], [2]]
    with pytest.raises(RequestError, match="give token ids"):
        encode_continuation(tokenizer, "\na")


@pytest.mark.parametrize(
    ("context", "given", "message"),
    [
        (["a", "b"], ["c"], "score with continuations takes one prompt, not 2"),
        ("", ["c"], "prompt 0: it has no tokens"),
        ("a", ["c", ""], "continuation 1: it has no tokens"),
        ("a", [[1], [260]], "continuation 1: a token id must be an integer from 0 to 259"),
        ("a", 7, "continuation 0: a prompt must be a string or a list of token ids"),
        (
            "a" * 1000,
            ["c" * 25],
            "continuation 0: it has 25 tokens, after 1,000 of context.*max_context=1024",
        ),
        ("a" * 1000, ["c"] * 4, "4 continuations; with a context of 1,000 tokens a call takes 3"),
    ],
)
def test_bad_continuations_are_refused_before_any_runs(context, given, message, monkeypatch):
    monkeypatch.setattr(continuations, "MAX_TOKENS_PER_CALL", 3000)
    runner = FakeRunner()
    with pytest.raises(RequestError, match=message):
        fake_llm(runner).score(context, continuations=given)
    assert not runner.steps


def test_freeing_the_cache_waits_for_running_calls_and_forgets_every_prefix():
    runner = FakeRunner(state_pages=2)
    llm = fake_llm(runner)
    stream = llm.stream(ids(900), max_tokens=100)
    tokens = next(stream).token_ids
    llm.free_cache()
    assert not runner.pages
    assert tokens + [delta.token_ids[0] for delta in stream] == expected_tokens(ids(900), 100)
    assert llm.generate(ids(900), max_tokens=3)[0].token_ids == expected_tokens(ids(900), 3)
    assert settled(llm).cached_tokens == 0
    llm.close()
    with pytest.raises(RequestError, match="closed"):
        llm.free_cache()
