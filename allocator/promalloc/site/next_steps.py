"""What an operator does after `promalloc init`."""

from shlex import quote

from promalloc.site import layout
from promalloc.site.layout import Site


def next_steps(site: Site) -> str:
    here = site.directory
    url = f" --url {quote(site.url)}"
    other_nodes = (
        f"""The allocator listens on loopback, so only this machine can join. For more, delete
   {layout.PROMETHEUS_CONFIG} and {layout.UNITS}/, and run this again with --listen 0.0.0.0:{site.port}."""
        if site.is_loopback
        else f"""Copy {layout.NODE_TOKEN} to every other node, install the exporter there and run:
     promalloc-exporter --announce {quote(site.url)} --token-file node.token
   Tokens cross the network unencrypted until you set up TLS."""
    )
    create = f"promalloc tokens create --tokens {quote(str(here / layout.TOKENS))}"
    signing_in = (
        "See"
        if site.is_loopback
        else f"""Make a token for each user, and an admin's for yourself:
     {create} USER --team TEAM
     export PROMALLOC_TOKEN=$({create} "$USER" --role admin)
   Then see"""
    )
    return f"""\
1. Start the services on this machine, and keep them running after you log out:
     systemctl --user enable --now {quote(str(here / layout.UNITS))}/*.service
     loginctl enable-linger
2. {other_nodes}
3. {signing_in} who is waiting, and accept each node:
     promalloc newcomers{url}
     promalloc accept NODE{url}
4. Nobody is told of an alert until you name a receiver in:
     {here / layout.ALERTMANAGER / "alertmanager.yml"}
5. For the dashboards, start Grafana with:
     GF_PATHS_PROVISIONING={quote(str(here / layout.PROVISIONING))}"""
