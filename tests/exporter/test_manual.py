"""Tests that the exporter's reference pages match the exporter."""

import re
import shlex

import pytest

from promalloc_exporter import names
from promalloc_exporter.gpu import health
from promalloc_exporter.gpu.model import DriverFault
from promalloc_exporter.help_texts import HELP
from promalloc_exporter.options import PROGRAM, parse_options
from tests.exporter.pci_bus import MI300X, with_pci_devices
from tests.support.manual import read_pages

MANUAL = read_pages("reference/exporter", "reference/exporter-metrics", "reference/gpu-faults")


def rows(first_cell):
    """Returns the cells of each table row whose first cell matches the pattern."""
    lines = re.findall(rf"(?m)^\| `{first_cell}` \|.*", MANUAL)
    return [[cell.strip() for cell in line.replace("`", "").split("|")[1:-1]] for line in lines]


def test_the_metric_tables_match_the_served_metrics(start_exporter, start_program, listen, tmp_path):
    listen("127.0.0.1")
    dgx = start_exporter(
        "dgx-h100", "--label", "rack=r1", command=with_pci_devices(tmp_path, {"0000:03:00.0": MI300X})
    )
    dgx.append(f"gpu.4.compute_processes={start_program('nvidia-cuda-mps-server').pid}:30")
    dgx.append("gpu.4.compute_mode=3", "gpu.5.own_numa_node=2")
    dgx.append("gpu.3.xid=48", f"gpu.2.compute_processes={dgx.pid}:1")
    (dgx.state_dir / "resident").write_text("llama-3-70b")
    withdrawn = start_exporter("consumer")
    (withdrawn.state_dir / "withdrawn").write_text("repair")
    served = {}
    for exporter in (dgx, withdrawn, start_exporter("mig-a100"), start_exporter("unified-memory")):
        metrics = exporter.scrape()
        meanings = dict(re.findall(r"(?m)^# HELP (\S+) (.*)", metrics.text))
        served |= {sample.name: (set(sample.labels), meanings[sample.name]) for sample in metrics.samples}
    served.setdefault(names.CPU_INFO, ({"model"}, HELP[names.CPU_INFO]))  # ARM kernels name no model
    served.setdefault(
        names.GPU_COHERENT_MEMORY, ({"uuid"}, HELP[names.GPU_COHERENT_MEMORY])
    )  # in a container

    documented = {
        name: (set(re.findall(r"\w+", labels)), meaning) for name, labels, meaning in rows(r"promalloc_\w+")
    }
    assert documented == served
    contract = {str(value) for name, value in vars(names).items() if name.isupper()}
    assert set(served) == {name for name in contract if name.startswith("promalloc_")}


def test_the_flag_table_has_every_flag_and_its_true_default(capsys):
    with pytest.raises(SystemExit):
        parse_options(["--help"])
    offered = set(re.findall(r"(?m)^  (--[a-z-]+)", capsys.readouterr().out))
    defaults = {usage.split()[0]: default for usage, default, _ in rows("--[^`]+")}
    assert set(defaults) == offered
    for flag in ("--listen", "--disk", "--limits", "--fault-xids"):
        assert parse_options([flag, defaults[flag]]) == parse_options([])


def test_the_examples_parse():
    examples = re.findall(rf"(?m)^{PROGRAM} (.*)", MANUAL)
    assert examples
    for example in examples:
        assert parse_options(shlex.split(example)) != parse_options([])


def test_every_fault_reason_is_explained():
    reasons = {health.LOST, health.ECC_UNCORRECTED, health.REMAP_FAILED, health.HISTORY_LOST, *DriverFault}
    assert reasons | {"xid_N"} <= {row[0] for row in rows(r"\w+")}
