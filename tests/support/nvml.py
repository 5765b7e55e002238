"""Builds the fake NVML, on which the real nvidia-ml-py runs without a GPU."""

import hashlib
import subprocess
import tempfile
from functools import cache
from pathlib import Path

SOURCE = Path(__file__).with_name("fake_nvml")
BUILDS = Path(__file__).parents[2] / ".tools" / "fake-nvml"
LIBRARY = "libnvidia-ml.so.1"
SCENARIOS = sorted(path.stem for path in (SOURCE / "scenarios").glob("*.txt"))


@cache
def library_dir() -> Path:
    """The directory for LD_LIBRARY_PATH. The library is compiled once for each version of its source."""
    directory = BUILDS / hashlib.sha256((SOURCE / "nvml.c").read_bytes()).hexdigest()[:16]
    if not (directory / LIBRARY).exists():
        directory.mkdir(parents=True, exist_ok=True)
        # Parallel test runs may each build it; the rename lets none of them load half a file.
        with tempfile.TemporaryDirectory(dir=BUILDS) as scratch:
            subprocess.run(["sh", SOURCE / "build", scratch], check=True)
            Path(scratch, LIBRARY).replace(directory / LIBRARY)
    return directory


def scenario_text(name: str) -> str:
    return (SOURCE / "scenarios" / f"{name}.txt").read_text()


def nvml_environment(scenario_file: Path) -> dict[str, str]:
    """Returns the environment variables that make a process load the fake NVML with this scenario file."""
    return {"LD_LIBRARY_PATH": str(library_dir()), "FAKE_NVML_SCENARIO": str(scenario_file)}
