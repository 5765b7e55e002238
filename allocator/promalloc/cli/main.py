"""The entry point of the `promalloc` command."""

import io
import sys
from importlib import import_module

import click

from promalloc_exporter import __version__

# The commands in each module of commands/.
_COMMANDS = {
    "db": "db",
    "doctor": "doctor",
    "init": "init",
    "jobs": "jobs logs wait cancel retry runner",
    "leases": "allocate adopt renew release leases",
    "login": "login",
    "nodes": "nodes drain undrain forget newcomers accept reject",
    "queue": "queue reserve reservations unreserve",
    "reports": "events usage waste",
    "rules": "rules",
    "run": "run shell",
    "serve": "serve up",
    "simulate": "simulate",
    "submit": "submit",
    "tokens": "tokens",
}
_MODULE_OF = {name: module for module, names in _COMMANDS.items() for name in names.split()}


class _LazyGroup(click.Group):
    """Imports only the command that is used, which keeps the start fast."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_OF)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # For a mistyped name all are loaded, so that click can suggest the nearest.
        for name in [cmd_name] if cmd_name in _MODULE_OF else _MODULE_OF:
            self.add_command(getattr(import_module(f"promalloc.cli.commands.{_MODULE_OF[name]}"), name))
        return self.commands.get(cmd_name)


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="promalloc")
def main() -> None:
    """Share the GPUs, CPUs and RAM of a cluster, based on what Prometheus measures.

    Start with `promalloc up`, or with `promalloc up --demo 20` if you have no GPU.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale's encoding
