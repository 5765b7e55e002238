"""`python -m tests.fuzz TARGET --minutes 10` runs one coverage-guided fuzzer. It needs atheris.

A target is a module with `SEEDS`, `WORDS` for the mutator, `MAX_LENGTH` and `check`, which raises on a
finding. It may also have `mutate`, which knows the input's structure.
The run stops at the first one and saves its input, which `--replay FILE` checks again.
"""

import argparse
import importlib
import logging
import sys
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris

from tests.support.tools import REPOSITORY

parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
parser.add_argument("target", choices=["rules", "units", "replies"])
parser.add_argument("--minutes", type=float, default=10)
parser.add_argument("--replay", type=Path, metavar="FILE")
options = parser.parse_args()

with atheris.instrument_imports(include=["promalloc", "yaml"], enable_loader_override=False):
    target = importlib.import_module(f"tests.fuzz.{options.target}")

if options.replay:
    sys.exit(target.check(options.replay.read_bytes()))

folder = REPOSITORY / ".tools" / "fuzz" / options.target
corpus, words = folder / "corpus", folder / "words"
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(target.SEEDS):
    (corpus / f"seed-{number}").write_bytes(seed)
escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in target.WORDS)
words.write_text("".join(f'"{word}"\n' for word in escaped))
flags = {
    "max_total_time": max(1, round(options.minutes * 60)),
    "max_len": target.MAX_LENGTH,
    "timeout": 60,  # for a hang; each target has a tighter bound on CPU time
    "dict": words,
    "artifact_prefix": f"{folder}/",
    "print_final_stats": 1,
}


def mutate(data, most_bytes, seed):
    random = Random(seed)
    if hasattr(target, "mutate") and random.random() < 0.7:
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return target.mutate(data, random)[:most_bytes]
    return atheris.Mutate(data, most_bytes)


logging.disable(logging.WARNING)
arguments = [sys.argv[0], str(corpus), *(f"-{name}={value}" for name, value in flags.items())]
atheris.Setup(arguments, target.check, custom_mutator=mutate)
atheris.Fuzz()
