import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudarun.text import TextStream
from tests.text.vocabularies import byte_level, save_tokenizer, sentencepiece


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def tokenizer(request, tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param())


def deltas(stream, ids):
    return [*map(stream.push, ids), stream.flush()]


def test_characters_split_over_tokens_come_out_whole(tokenizer):
    emitted = deltas(TextStream(tokenizer, [], ()), tokenizer.encode("日本🦙é"))
    assert [delta for delta in emitted if delta] == list("日本🦙é")


def test_a_character_that_is_cut_short_ends_as_a_replacement(tokenizer):
    ids = tokenizer.encode("a🦙")[:-1]
    assert "".join(deltas(TextStream(tokenizer, [], ()), ids)) == tokenizer.decode(ids) == "a\ufffd"


@settings(derandomize=True, deadline=None)
@given(data=st.data())
def test_joined_deltas_equal_the_whole_text_for_any_ids(tokenizer, data):
    ids = data.draw(st.lists(st.integers(0, tokenizer.vocab_size + 2)))
    assert "".join(deltas(TextStream(tokenizer, [], ()), ids)) == tokenizer.decode(ids)


def test_a_first_token_keeps_its_space_unless_it_opens_the_text(tmp_path):
    tokenizer = save_tokenizer(tmp_path, sentencepiece())
    bos, hello, world = tokenizer.encode("Hello world")
    assert TextStream(tokenizer, [bos, hello], ()).push(world) == " world"
    assert TextStream(tokenizer, [bos], ()).push(world) == "world"


@pytest.mark.parametrize(
    ("stop", "expected", "stopped"),
    [
        (["lo wor"], ["Hel", "", ""], True),
        (["orl"], ["Hell", "o w", ""], True),
        (["ld", " w"], ["Hello", "", ""], True),
        (["lo there"], ["Hel", "lo world", ""], False),
        (["world!"], ["Hello", " ", "world"], False),
    ],
)
def test_text_is_held_only_while_it_may_be_a_stop_string(tokenizer, stop, expected, stopped):
    stream = TextStream(tokenizer, [], stop)
    assert deltas(stream, tokenizer.encode("Hello world")[-2:]) == expected
    assert stream.stopped == stopped


@settings(derandomize=True, deadline=None)
@given(text=st.text("lo é"), stop=st.lists(st.text("lo é", min_size=1, max_size=4), max_size=3))
def test_stop_strings_act_as_a_search_of_the_whole_text_after_each_token(tokenizer, text, stop):
    ids, stream = tokenizer.encode(text), TextStream(tokenizer, [], stop)
    prefixes = (tokenizer.decode(ids[:count]) for count in range(len(ids) + 1))
    seen = next((prefix for prefix in prefixes if any(string in prefix for string in stop)), text)
    end = min((seen.index(string) for string in stop if string in seen), default=len(seen))
    assert "".join(deltas(stream, ids)) == seen[:end]
    assert stream.stopped == (end < len(seen))


def test_a_stop_string_may_name_a_special_token(tokenizer):
    stream = TextStream(tokenizer, [], ["</s>", "o!"])
    assert "".join(deltas(stream, tokenizer.encode("Hello</s>world"))) == "Hello"
    assert stream.stopped


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("</s> world", ["Hello", "", "", "", ""]),
        ("lo</s> w", ["Hel", "", "", "", ""]),
        ("ld</s>", ["Hello", "", " wor", "", ""]),
        ("</s> world</s>", ["Hello", "", "", "", ""]),
        ("lo w", ["Hel", "", "", "", ""]),
        ("lo</s> there", ["Hel", "", "lo world", "", ""]),
        ("s", ["Hello", "", " world", "", ""]),
        ("lo</", ["Hel", "", "lo world", "", ""]),
    ],
)
def test_a_stop_string_may_mix_whole_special_tokens_and_text(tokenizer, stop, expected):
    (hello, world), end = tokenizer.encode("Hello world")[-2:], tokenizer.encode("</s>")[-1]
    stream = TextStream(tokenizer, [], [stop])
    assert deltas(stream, [hello, end, world, end]) == expected
    assert stream.stopped == ("".join(expected) != "Hello world")


@settings(derandomize=True, deadline=None, max_examples=500)
@given(
    units=st.lists(st.sampled_from(["o", "<", "<s>", "</s>"]), max_size=8),
    stop=st.lists(st.lists(st.sampled_from(["o", "<", "<s>", "</s>"]), min_size=1, max_size=3).map("".join)),
)
def test_stop_strings_match_the_text_or_any_run_of_whole_tokens(tokenizer, units, stop):
    def text_of(units):
        return "".join(unit for unit in units if len(unit) == 1)

    for count in range(len(units) + 1):
        text = text_of(units[:count])
        found = [text.index(string) for string in stop if string in text]
        found += [len(text_of(units[:i])) for i in range(count) if "".join(units[i:count]) in stop]
        if found:
            break
    stream = TextStream(tokenizer, [], stop)
    ids = [tokenizer.encode(unit)[-1] for unit in units]
    assert "".join(deltas(stream, ids)) == text[: min(found, default=None)]
    assert stream.stopped == bool(found)


def test_a_broken_character_before_a_mixed_stop_string_ends_as_a_replacement(tokenizer):
    ids = [*tokenizer.encode("a🦙")[:-1], tokenizer.encode("</s>")[-1], tokenizer.encode("o")[-1]]
    assert "".join(deltas(TextStream(tokenizer, [], ["</s>o"]), ids)) == "a\ufffd"


@pytest.mark.parametrize(("stop", "expected"), [([], "Hello</s> world"), (["</s> w"], "Hello")])
def test_special_tokens_that_are_not_skipped_are_text(tokenizer, stop, expected):
    (hello, world), end = tokenizer.encode("Hello world")[-2:], tokenizer.encode("</s>")[-1]
    stream = TextStream(tokenizer, [], stop, skip_special_tokens=False)
    assert "".join(deltas(stream, [hello, end, tokenizer.vocab_size, world])) == expected


def test_without_a_tokenizer_there_is_no_text():
    assert deltas(TextStream(None, [1], ()), [2, 3]) == ["", "", ""]
