"""`cudarun chat`."""

import contextlib
import sys
from argparse import ArgumentParser, Namespace

from cudarun.cli.flags import JSON_VALUE, add_load_flags, add_sampling_flags, load_keywords, sampling_keywords
from cudarun.cli.printing import print_parts, print_stream, say
from cudarun.errors import RequestError
from cudarun.llm import LLM, session_of
from cudarun.loading import load
from cudarun.sampling import Sampling
from cudarun.text.reply_formats import find_reply_format
from cudarun.text.thinking import find_thinking


def add_flags(parser: ArgumentParser) -> None:
    add_load_flags(parser)
    add_sampling_flags(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument("--template-kwargs", help="such as '{\"enable_thinking\": false}'", **JSON_VALUE)


def run(arguments: Namespace) -> int:
    """Holds a conversation, a message a line. Ctrl-C stops a reply, /clear starts over, Ctrl-D ends."""
    sampling = Sampling(**{"max_tokens": 2048, **sampling_keywords(arguments)})
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing)
    with load(**load_keywords(arguments)) as llm:
        reader, history = session_of(llm).reader, opening
        while True:
            try:
                line = input("> " if interactive else "")
            except EOFError:
                print(end="\n" if interactive else "")
                return 0
            if line.strip() == "/clear":
                history = opening
            elif line.strip():
                messages = [*history, {"role": "user", "content": line}]
                try:
                    prompt = reader.chat_ids(messages, template_kwargs=arguments.template_kwargs)
                    reply = _print_reply(llm, prompt, sampling)
                    history = [*messages, {"role": "assistant", "content": reply}]
                except (KeyboardInterrupt, RequestError) as error:
                    if not interactive:
                        raise
                    say("dropped this turn", f"{str(error) or 'interrupted'} (/clear starts over)")


def _print_reply(llm: LLM, prompt: list[int], sampling: Sampling) -> str:
    """Returns what the history is to keep. Where no text marks the end of a thought, that is the answer."""
    deltas, tokenizer = llm.stream(prompt, sampling=sampling), llm.tokenizer
    assert tokenizer is not None
    thinking = find_thinking(tokenizer, prompt)
    if thinking is None or tokenizer.decode([thinking.close_id]) or not sampling.skip_special_tokens:
        return print_stream(deltas)
    parser = find_reply_format(tokenizer, prompt, True, None).new_parser()
    return print_parts(
        parser.push(each.token_ids, each.text, each.finish_reason is not None, each.finish_reason == "length")
        for each in deltas
    )
