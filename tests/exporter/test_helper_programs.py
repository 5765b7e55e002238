"""Tests which programs leave a GPU idle, and which GPUs can be shared through MPS."""

import secrets

import pytest

from promalloc_exporter import names
from promalloc_exporter.gpu.model import GpuIdentity
from promalloc_exporter.gpu.mps import served_gpus
from promalloc_exporter.host.programs import Program, ProgramList
from tests.support.exporter import COMMAND, running_exporter
from tests.support.nvml import scenario_text

MIB = 1 << 20


@pytest.fixture(scope="module")
def shared_desktop():
    flags = ["--helper", "/opt/bin/keep-the-gpu-warm", "--helper", "viewer-*"]
    with running_exporter("desktop-4080", *flags) as exporter:
        yield exporter


@pytest.fixture
def desktop(shared_desktop):
    shared_desktop.scenario_file.write_text(scenario_text("desktop-4080"))
    return shared_desktop


def occupy(exporter, compute, graphics=None):
    """Lists each program on GPU 0 with its MiB. Returns the jobs that are counted, and the helpers' MiB."""
    for kind, sizes in (("compute", compute), ("graphics", graphics or {})):
        exporter.append(f"gpu.0.{kind}_processes=" + " ".join(f"{p.pid}:{mib}" for p, mib in sizes.items()))
    metrics = exporter.scrape()
    jobs = metrics.value(names.GPU_COMPUTE_PROCESSES)
    assert jobs == sum(count for _, count in metrics.series(names.USAGE_GPU_PROCESSES))
    return jobs, (metrics.value(names.GPU_HELPER_MEMORY) or 0) / MIB


def test_a_desktop_gpu_is_idle_until_even_a_tiny_job_starts(desktop, start_program):
    compositor, keyboard, bridge = map(
        start_program, ("kwin_wayland", "plasma-keyboard", "xwaylandvideobridge")
    )
    graphics = {compositor: 25, keyboard: 200, bridge: 3, start_program("editor"): 90}
    graphics[start_program("blender")] = 900
    assert occupy(desktop, {compositor: 25}, graphics) == (0, 318)
    assert occupy(desktop, {compositor: 25, start_program("python3"): 2}, graphics) == (1, 318)


def test_the_helper_flag_adds_helper_programs(desktop, start_program):
    named = {start_program("keep-the-gpu-warm"): 300, start_program("viewer-2"): 40}
    assert occupy(desktop, named) == (0, 340)
    assert occupy(desktop, named | {start_program("keep-the-gpu-warmer"): 5}) == (1, 340)


def test_a_helper_with_heavy_gpu_use_counts_as_a_job(desktop, start_program):
    compositor, viewer = start_program("gnome-shell"), start_program("viewer-1")
    assert occupy(desktop, {compositor: 100, viewer: 9000}) == (1, 100)
    desktop.append("gpu.0.utilization=30")
    assert occupy(desktop, {viewer: 300}) == (0, 300)
    desktop.append("gpu.0.utilization=95")
    assert occupy(desktop, {viewer: 300}) == (1, 0)
    assert occupy(desktop, {viewer: 300, start_program("train"): 50}) == (1, 300)


def test_a_process_of_a_lease_is_never_a_helper(desktop, start_program):
    lease = secrets.token_hex(5)
    viewer = start_program("viewer-1", names.LEASE_ARGUMENT_PREFIX + lease)
    renderer = start_program("blender", env={names.LEASE_VARIABLE: lease})
    assert occupy(desktop, {viewer: 300}, {renderer: 2000}) == (2, 0)
    assert desktop.scrape().value(names.USAGE_GPU_MEMORY, lease=lease) == 2300 * MIB


def test_an_mps_server_is_a_helper_only_while_its_clients_can_be_listed(desktop, start_program):
    server = start_program("nvidia-cuda-mps-server")
    assert desktop.scrape().value(names.GPU_MPS_ENABLED) is None
    assert occupy(desktop, {server: 30}) == (0, 30)
    assert desktop.scrape().value(names.GPU_MPS_ENABLED) == 1
    desktop.append("gpu.0.mps_processes=4100050:500")
    assert occupy(desktop, {server: 30}) == (1, 30)
    desktop.append("gpu.0.mps_processes=!no_permission")
    assert occupy(desktop, {server: 30}) == (1, 0)


def test_an_mps_daemon_run_by_root_enables_mps_on_the_gpus_that_it_serves(start_exporter, tmp_path):
    # A separate pid namespace hides the daemon from the exporters of other tests.
    daemon = tmp_path / "nvidia-cuda-mps-control"
    daemon.symlink_to("/bin/sh")
    script = 'CUDA_VISIBLE_DEVICES=1,2 "$0" -c "sleep 600; :" -d & exec "$@"'
    as_root = ("unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child")
    exporter = start_exporter("pcie-pairs", command=(*as_root, "sh", "-c", script, str(daemon), *COMMAND))
    metrics = exporter.scrape_until(lambda metrics: metrics.series(names.GPU_MPS_ENABLED))
    assert set(metrics.by("uuid", names.GPU_MPS_ENABLED)) == {exporter.uuid(1), exporter.uuid(2)}


@pytest.mark.parametrize(
    ("environment", "served"),
    [
        ({}, []),
        ({"HOME": "/root"}, ["GPU-aa1", "GPU-ab2"]),
        ({"CUDA_MPS_PIPE_DIRECTORY": "/run/private"}, []),
        ({"CUDA_VISIBLE_DEVICES": "1"}, []),
        ({"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ["GPU-ab2"]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-ab, GPU-a, GPU-aa1"}, ["GPU-ab2"]),
        ({"CUDA_VISIBLE_DEVICES": ""}, []),
    ],
)
def test_a_control_daemon_serves_only_the_gpus_that_it_certainly_sees(environment, served):
    assert (
        served_gpus(environment, {0: GpuIdentity("GPU-aa1", "3060"), 1: GpuIdentity("GPU-ab2", "4090")})
        == served
    )


@pytest.mark.parametrize(
    ("comm", "cmdline", "is_helper"),
    [
        ("Xorg", "/usr/lib/xorg/Xorg\0vt2\0", True),
        ("gnome-remote-de", "/usr/libexec/gnome-remote-desktop-daemon\0", True),
        ("snapd-desktop-i", "", True),
        (".gnome-shell-wr", "/nix/store/x/bin/gnome-shell\0", True),
        ("chrome", "/opt/google/chrome/chrome --type=gpu-process --dir=/a/b\0", True),
        ("python3", "python3\0/usr/bin/Xorg\0", False),
        ("python3", "python3 train.py --out /tmp/Xorg\0", False),
        ("plasma-sim", "./plasma-sim\0", False),
        ("nvidia-cuda-mps", "nvidia-cuda-mps-control\0-d\0", False),
        ("ffmpeg", "ffmpeg\0", False),
    ],
)
def test_a_helper_is_known_by_its_file_name(comm, cmdline, is_helper):
    assert (Program.parse(comm.encode(), cmdline.encode()) in ProgramList(names.HELPER_PROGRAMS)) == is_helper
