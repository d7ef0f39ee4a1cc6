"""The `cudarun` command."""

import contextlib
import json
import os
import platform
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any, NoReturn

from cudarun.checkpoint import open_checkpoint
from cudarun.errors import CudarunError, RequestError
from cudarun.flags import JSON_VALUE, add_load_flags, add_sampling_flags, load_keywords, sampling_keywords
from cudarun.llm import session_of
from cudarun.loading import load
from cudarun.results import Delta
from cudarun.sampling import Sampling
from cudarun.serve.commands import add_batch_flags, add_serve_flags, batch, serve

Command = Callable[[Namespace], int]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 after an error, 2 after bad input and 130 after Ctrl-C."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            arguments = _parser().parse_args(argv)
            run: Command = arguments.run
            status = run(arguments)
            sys.stdout.flush()
            return status
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CudarunError, OSError, MemoryError, UnicodeError) as error:
        _say("error", str(error) or type(error).__name__)
        return 2 if isinstance(error, RequestError) else 1
    except KeyboardInterrupt:
        return 130


class _Parser(ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)  # a new flag would break the scripts that use one

    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message}; see '{self.prog} --help'")


def _parser() -> ArgumentParser:
    parser = _Parser(prog="cudarun", description="Runs language models on hand-written CUDA kernels.")
    commands = parser.add_subparsers(title="commands", required=True, dest="command")

    def add(name: str, run: Command, *flags: Callable[[ArgumentParser], None]) -> ArgumentParser:
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        for add_flags in flags:
            add_flags(command)
        return command

    command = add("generate", _generate, add_load_flags, add_sampling_flags)
    command.add_argument("prompt", nargs="*", help="one or more prompts (default: standard input)")
    command.add_argument("-B", "--B", type=int, default=1, metavar="N", help="sequences for each prompt")
    command.add_argument("--json", action="store_true", help="print each whole completion as a JSON line")

    command = add("chat", _chat, add_load_flags, add_sampling_flags)
    command.add_argument("--system", metavar="TEXT", help="the system message")
    command.add_argument("--template-kwargs", help="such as '{\"enable_thinking\": false}'", **JSON_VALUE)

    add("batch", batch, add_batch_flags, add_load_flags, add_sampling_flags)
    add("serve", serve, add_serve_flags, add_load_flags)
    add("doctor", _doctor).add_argument("-m", "--model", help="also check that this checkpoint opens")
    return parser


def _generate(arguments: Namespace) -> int:
    """Continues prompts."""
    sampling = Sampling(**sampling_keywords(arguments))
    if not arguments.prompt and sys.stdin.isatty():
        raise RequestError("give a prompt, as an argument or on standard input")
    prompts = arguments.prompt or [sys.stdin.read().removeprefix("\ufeff")]
    with load(**load_keywords(arguments)) as llm:
        if arguments.json or sampling.top_logprobs:
            for completion in llm.generate(prompts, arguments.B, sampling=sampling):
                print(json.dumps(asdict(completion)))
        elif len(prompts) == 1 and arguments.B == 1:
            _print_stream(llm.stream(prompts, sampling=sampling))
        else:
            for index, completion in enumerate(llm.generate(prompts, arguments.B, sampling=sampling)):
                print(f"[{index}] {completion.text}")
    return 0


def _chat(arguments: Namespace) -> int:
    """Holds a conversation, a message a line. Ctrl-C stops a reply, /clear starts over, Ctrl-D ends."""
    sampling = Sampling(**{"max_tokens": 2048, **sampling_keywords(arguments)})
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing)
    with load(**load_keywords(arguments)) as llm:
        history = opening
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
                    prompt = session_of(llm).reader.chat_ids(
                        messages, template_kwargs=arguments.template_kwargs
                    )
                    reply = _print_stream(llm.stream(prompt, sampling=sampling))
                    history = [*messages, {"role": "assistant", "content": reply}]
                except (KeyboardInterrupt, RequestError) as error:
                    if not interactive:
                        raise
                    _say("dropped this turn", f"{str(error) or 'interrupted'} (/clear starts over)")


def _doctor(arguments: Namespace) -> int:
    """Reports the GPU, driver, CuPy and NVRTC that were found, or what to install."""
    from cudarun.cuda.doctor import diagnose

    findings = [("Python", f"{platform.python_version()} ({sys.executable})"), *diagnose()]
    width = max(len(label) for label, _ in findings)
    for label, finding in findings:
        print(f"{label:<{width}}  {finding}")
    if arguments.model:
        config = open_checkpoint(arguments.model).config
        print(f"{'Model':<{width}}  {config.family}, {config.layers} layers, context {config.max_context:,}")
    return 0


def _print_stream(deltas: Iterable[Delta]) -> str:
    pieces = []
    try:
        for delta in deltas:
            pieces.append(delta.text)
            print(delta.text, end="", flush=True)
    finally:
        print()
    return "".join(pieces)


def _say(kind: str, message: object) -> None:
    print(f"cudarun: {kind}: {' '.join(str(message).split())}", file=sys.stderr)
