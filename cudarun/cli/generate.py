"""`cudarun generate`."""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from cudarun.checks import unwrap
from cudarun.cli.flags import add_load_flags, add_sampling_flags, load_keywords, sampling_keywords
from cudarun.cli.printing import print_stream
from cudarun.errors import RequestError
from cudarun.loading import load
from cudarun.sampling import Sampling, count_rivals


def add_flags(parser: ArgumentParser) -> None:
    add_load_flags(parser)
    add_sampling_flags(parser)
    parser.add_argument("prompt", nargs="*", help="one or more prompts (default: standard input)")
    parser.add_argument("-B", "--B", type=int, default=1, metavar="N", help="sequences for each prompt")
    parser.add_argument("--json", action="store_true", help="print each whole completion as a JSON line")


def run(arguments: Namespace) -> int:
    """Continues prompts."""
    sampling = Sampling(**sampling_keywords(arguments))
    if not arguments.prompt and sys.stdin.isatty():
        raise RequestError("give a prompt, as an argument or on standard input")
    prompts = arguments.prompt or [sys.stdin.read().removeprefix("\ufeff")]
    with load(**load_keywords(arguments)) as llm:
        if arguments.json or count_rivals(sampling) or sampling.return_experts:
            for completion in llm.generate(prompts, arguments.B, sampling=sampling):
                print(json.dumps(asdict(completion), default=unwrap))
        elif len(prompts) == 1 and arguments.B == 1:
            print_stream(llm.stream(prompts, sampling=sampling))
        else:
            for index, completion in enumerate(llm.generate(prompts, arguments.B, sampling=sampling)):
                print(f"[{index}] {completion.text}")
    return 0
