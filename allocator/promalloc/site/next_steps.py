"""Writes the instructions that `promalloc init` prints at the end."""

from pathlib import Path
from shlex import join, quote
from textwrap import indent

from promalloc.site import layout
from promalloc.site.files import prometheus_additions
from promalloc.site.layout import WEB_USER, Site
from promalloc.site.units import ALLOCATOR_UNIT, existing_flags, exporter_flags

# The files whose text depends on whether the site uses TLS.
_SETTINGS = (layout.PROMETHEUS_CONFIG, layout.UNITS, layout.DATASOURCES)


def next_steps(site: Site) -> str:
    if upgrade := _switching_to_tls(site):
        return upgrade
    here = site.directory
    grafana = f"GF_PATHS_PROVISIONING={quote(str(here / layout.PROVISIONING))}"
    if site.has_web_password:
        grafana += f" {layout.PASSWORD_VARIABLE}=$(cat {quote(str(here / layout.WEB_PASSWORD))})"
    receivers = f"""Alerts are not sent anywhere until you add a receiver in:
     {here / layout.ALERTMANAGER / "alertmanager.yml"}"""
    steps = [
        f"""Start the services on this machine, and keep them running after you log out:
     systemctl --user enable --now {quote(str(here / layout.UNITS))}/*.service
     loginctl enable-linger""",
        *([_adding_to_prometheus(site)] if site.own_prometheus else []),
        *(_joining_on_loopback(site) if site.is_loopback else _joining_with_tls(site)),
        *([] if site.own_prometheus else [receivers]),
        f"""Edit {here / layout.RULES}. An editor with YAML support completes and checks its keys by
   {layout.RULES_SCHEMA}. Try each edit on a copy first, with `promalloc rules diff FILE`.""",
        f"""For the dashboards, start Grafana with:
     {grafana}""",
    ]
    return "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1))


def _adding_to_prometheus(site: Site) -> str:
    secrets = f"""
   It must be able to read {layout.CA_CERTIFICATE}, {layout.PROMETHEUS_TOKEN} and {layout.NODE_TOKEN}."""
    return f"""Add these entries to your Prometheus's configuration, and reload it. They are also in
   {site.directory / layout.PROMETHEUS_ADDITIONS}.

{indent(prometheus_additions(site), "     ")}{"" if site.is_loopback else secrets}
   If it runs as another user or on another machine, copy the files that it needs, and change their paths.
   If it asks for a login, add the flags for that to {ALLOCATOR_UNIT}: see `promalloc serve --help`."""


def _joining_on_loopback(site: Site) -> list[str]:
    return [
        f"""List the newcomers, and accept this machine:
     promalloc newcomers --url {quote(site.url)}
     promalloc accept NODE --url {quote(site.url)}
   The allocator listens on loopback, so no other machine can join.
   To add machines, run this again with --listen 0.0.0.0:{site.port}."""
    ]


def _joining_with_tls(site: Site) -> list[str]:
    here = site.directory
    create = f"promalloc tokens create --tokens {quote(str(here / layout.TOKENS))}"
    flags = join(exporter_flags(site, Path(Path(layout.NODE_PEM).name), Path(Path(layout.NODE_TOKEN).name)))
    login = f"""
   Prometheus and Alertmanager ask for the user {WEB_USER}, with the password in {layout.WEB_PASSWORD}."""
    url = f"PROMALLOC_URL={quote(site.url)}"
    return [
        f"""Copy {layout.NODE_PEM} and {layout.NODE_TOKEN} to every other node. Install the exporter, and run:
     promalloc-exporter {flags}""",
        f"""Create an admin token for yourself, list the newcomers, and accept each node, this machine too:
     export {url} PROMALLOC_CA_FILE={quote(str(here / layout.CA_CERTIFICATE))}
     export PROMALLOC_TOKEN=$({create} "$USER" --role admin)
     promalloc newcomers
     promalloc accept NODE{login if site.has_web_password else ""}""",
        """Make a login file for each user, and give it to them. It has their token, the URL and the CA:
     promalloc tokens create USER --team TEAM --login-file USER.login.yaml
   On their machine, they run:
     promalloc login USER.login.yaml""",
    ]


def _switching_to_tls(site: Site) -> str | None:
    """Returns the steps to switch to TLS, if a site for other machines has existing units without it."""
    flags = existing_flags(site.directory)
    if site.is_loopback or "--tls-cert" in flags:
        return None
    cannot_start = "--tokens" in flags and "--plain-http" not in flags
    names = "".join(f" --name {quote(name)}" for name in site.names)
    staying = f"""
The allocator will not start with them, because tokens would cross the network unencrypted. To accept that
and keep plain HTTP, add --plain-http to {ALLOCATOR_UNIT}."""
    return f"""\
This site's kept settings are for plain HTTP.{staying if cannot_start else ""}

Switching to TLS keeps the leases, the tokens and the accepted nodes. Choose a time when no job is running,
because one that was started with the http URL can no longer renew its lease.
1. Move the old settings aside, and write new ones:
     cd {quote(str(site.directory))}
     mkdir before-tls
     mv {" ".join(_SETTINGS)} before-tls/
     promalloc init . --listen {quote(site.listen)}{names}
2. Carry your own edits over from before-tls/. Above all, keep a --db that you changed.
3. Restart the services:
     systemctl --user daemon-reload
     systemctl --user restart 'promalloc*'
4. Follow the steps that `init` then prints for the other nodes and for the users."""
