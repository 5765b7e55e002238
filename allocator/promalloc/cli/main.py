"""The entry point of the `promalloc` command."""

import io
import sys

import click

from promalloc.cli.commands.db import db
from promalloc.cli.commands.doctor import doctor
from promalloc.cli.commands.init import init
from promalloc.cli.commands.leases import adopt, allocate, leases, release, renew
from promalloc.cli.commands.nodes import accept, drain, events, forget, newcomers, nodes, reject, undrain
from promalloc.cli.commands.rules import rules
from promalloc.cli.commands.run import run
from promalloc.cli.commands.serve import serve, up
from promalloc.cli.commands.tokens import tokens
from promalloc.cli.commands.usage import usage
from promalloc_exporter import __version__


@click.group(
    commands=[
        *(up, serve, init, rules, doctor, tokens, db),
        *(allocate, run, adopt, renew, release, leases, usage),
        *(nodes, events, drain, undrain, forget, newcomers, accept, reject),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="promalloc")
def main() -> None:
    """Share the GPUs, CPUs and RAM of a cluster, based on what Prometheus measures.

    Start with `promalloc up`, or with `promalloc up --demo 20` if you have no GPU.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale's encoding
