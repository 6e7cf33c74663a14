"""The message about an unused accelerator, on mock device files."""

import jax
import pytest
from helpers import jax_only

from keras_nanochat.backends.jax import devices

pytestmark = [jax_only, pytest.mark.one_backend]
PCI_DEVICE = "sys/bus/pci/devices/0000:00:04.0"
TPU_FILES = {f"{PCI_DEVICE}/vendor": "0x1ae0\n", f"{PCI_DEVICE}/device": "0x0063\n"}
GPU_FILES = {"dev/nvidia3": ""}


@pytest.fixture
def start_devices(tmp_path, monkeypatch, capsys):
    """Starts JAX's devices twice on a mock filesystem, and returns the lines of stderr."""
    if jax.default_backend() != "cpu":
        pytest.skip("JAX is using an accelerator")
    original_platforms = jax.config.jax_platforms

    def start_with_files(files, jax_platforms=None):
        for name, contents in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(contents)
        jax.config.update("jax_platforms", jax_platforms)
        devices.initialize_backend()
        devices.initialize_backend()
        return capsys.readouterr().err.splitlines()

    monkeypatch.setattr(devices, "FILESYSTEM_ROOT", tmp_path)
    devices.report_unused_accelerator.cache_clear()
    yield start_with_files
    jax.config.update("jax_platforms", original_platforms)
    devices.report_unused_accelerator.cache_clear()


@pytest.mark.parametrize(
    ("files", "extra"),
    [(TPU_FILES, "tpu"), (GPU_FILES, "cuda"), ({"usr/lib/wsl/lib/libcuda.so.1": ""}, "cuda")],
)
def test_unused_accelerator_is_reported_once_with_its_extra(start_devices, files, extra):
    (message,) = start_devices(files)
    assert "running on the CPU" in message and f"`{extra}` extra" in message


@pytest.mark.parametrize(
    "files",
    [
        {},
        TPU_FILES | {f"{PCI_DEVICE}/device": "0x0042\n"},  # Google's virtual network controller
        TPU_FILES | {f"{PCI_DEVICE}/vendor": "0x8086\n"},
        {f"{PCI_DEVICE}/vendor": "0x1ae0\n"},
    ],
)
def test_other_devices_are_not_reported(start_devices, files):
    assert start_devices(files) == []


def test_explicit_cpu_platform_is_not_reported(start_devices):
    assert start_devices(GPU_FILES, jax_platforms="cpu") == []
