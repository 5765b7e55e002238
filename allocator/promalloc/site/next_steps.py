"""Writes the instructions that `promalloc init` prints at the end."""

from pathlib import Path
from shlex import join, quote

from promalloc.site import layout
from promalloc.site.layout import WEB_USER, Site
from promalloc.site.units import ALLOCATOR_UNIT, existing_allocator_flags, exporter_flags

# The files whose text depends on whether the site uses TLS.
_SETTINGS = (layout.PROMETHEUS_CONFIG, layout.UNITS, layout.DATASOURCES)


def next_steps(site: Site) -> str:
    if upgrade := _switching_to_tls(site):
        return upgrade
    here = site.directory
    grafana = f"GF_PATHS_PROVISIONING={quote(str(here / layout.PROVISIONING))}"
    if not site.is_loopback:
        grafana += f" {layout.PASSWORD_VARIABLE}=$(cat {quote(str(here / layout.WEB_PASSWORD))})"
    steps = [
        f"""Start the services on this machine, and keep them running after you log out:
     systemctl --user enable --now {quote(str(here / layout.UNITS))}/*.service
     loginctl enable-linger""",
        *(_joining_on_loopback(site) if site.is_loopback else _joining_with_tls(site)),
        f"""Alerts are not sent anywhere until you add a receiver in:
     {here / layout.ALERTMANAGER / "alertmanager.yml"}""",
        f"""For the dashboards, start Grafana with:
     {grafana}""",
    ]
    return "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1))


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
    url = f"PROMALLOC_URL={quote(site.url)}"
    return [
        f"""Copy {layout.NODE_PEM} and {layout.NODE_TOKEN} to every other node. Install the exporter, and run:
     promalloc-exporter {flags}""",
        f"""Create an admin token for yourself, list the newcomers, and accept each node, this machine too:
     export {url} PROMALLOC_CA_FILE={quote(str(here / layout.CA_CERTIFICATE))}
     export PROMALLOC_TOKEN=$({create} "$USER" --role admin)
     promalloc newcomers
     promalloc accept NODE
   Prometheus and Alertmanager ask for the user {WEB_USER}, with the password in {layout.WEB_PASSWORD}.""",
        f"""Create a token for each user:
     {create} USER --team TEAM
   Give them the token and a copy of {layout.CA_CERTIFICATE}, which is public. On their machine, they set:
     {url} PROMALLOC_TOKEN=TOKEN PROMALLOC_CA_FILE=/path/to/{layout.CA_CERTIFICATE}""",
    ]


def _switching_to_tls(site: Site) -> str | None:
    """Returns the steps to switch to TLS, if a site for other machines has existing units without it."""
    flags = existing_allocator_flags(site.directory)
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
