"""Installs Kubernetes's control plane and Nomad from conda-forge."""

import shutil
import subprocess

from tests.support.tools import TOOLS

PREFIX = TOOLS / "peers"
BIN = PREFIX / "bin"
# The versions are pinned because their flags, and Nomad's registration of nodes, change between releases.
_PACKAGES = ("kubernetes-server=1.34", "etcd", "nomad=1.11")


def install() -> None:
    if all((BIN / name).exists() for name in ("etcd", "kube-apiserver", "kube-scheduler", "nomad")):
        return
    if not shutil.which("micromamba"):
        raise SystemExit("The peers come from conda-forge: install micromamba, or give --no-peers.")
    shutil.rmtree(PREFIX, ignore_errors=True)
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(PREFIX)]
    subprocess.run([*create, "--override-channels", "--channel", "conda-forge", *_PACKAGES], check=True)
