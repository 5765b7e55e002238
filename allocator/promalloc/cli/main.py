import io
import sys

import click

from promalloc.cli.db_commands import db
from promalloc.cli.discovery_commands import accept, newcomers, reject
from promalloc.cli.doctor_command import doctor
from promalloc.cli.init_command import init
from promalloc.cli.lease_commands import adopt, allocate, leases, release, renew
from promalloc.cli.node_commands import drain, events, forget, nodes, undrain
from promalloc.cli.rules_commands import rules
from promalloc.cli.run_command import run
from promalloc.cli.server_commands import serve, up
from promalloc.cli.token_commands import tokens
from promalloc.cli.usage_command import usage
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
    """Share GPUs, CPUs and RAM, by what Prometheus measures to be free.

    Start with `promalloc up`, or with `promalloc up --demo 20` if you have no GPU.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit the locale
