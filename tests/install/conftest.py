import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution, distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.tools import REPOSITORY


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A git repository of the working tree as it is now, committed or not."""
    copy = tmp_path_factory.mktemp("source") / "promalloc"
    skipped = shutil.ignore_patterns(".git", ".venv", ".tools", ".*_cache", ".hypothesis", "__pycache__")
    shutil.copytree(REPOSITORY, copy, ignore=skipped)
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        subprocess.run([*git, *step], cwd=copy, env=environment, check=True, capture_output=True)
    return copy


@pytest.fixture
def install(tmp_path):
    """Installs into a new virtual environment, and returns its folders of programs and packages.

    To spare a download, the declared dependencies, and no others, are linked from the tests' own environment.
    """

    def run(requirement):
        venv = tmp_path / "venv"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "--disable-pip-version-check"]
        subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-cache-dir", requirement], check=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(venv)}))
        [installed] = distributions(path=[str(packages)])
        (venv / "dependencies").mkdir()
        _link_dependencies(installed, venv / "dependencies")
        (packages / "dependencies.pth").write_text(str(venv / "dependencies"))
        return venv / "bin", packages

    return run


def _link_dependencies(package, folder):
    for needed in map(Requirement, package.requires or ()):
        if needed.marker and not needed.marker.evaluate({"extra": ""}):
            continue
        dependency = distribution(needed.name)
        assert needed.specifier.contains(dependency.version, prereleases=True)
        for top in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(dependency.locate_file(top))
        _link_dependencies(dependency, folder)
