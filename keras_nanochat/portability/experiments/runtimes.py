"""The runtime interface that experiments use, for torch, JAX and PyTorch/XLA.

PyTorch/XLA's interpreter imports this too, and may have nothing but torch, torch_xla and NumPy.
"""

import concurrent.futures
import functools
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_nanochat.portability.experiments import registry

WARMUP_STEPS, COUNTED_STEPS = 2, 4
HOST_READ_METHODS = ("item", "tolist", "__bool__", "__float__", "__int__", "__index__")
# A `torch.Tensor` or `jax.Array`, depending on the runtime.
Tensor = Any


class NotRun(Exception):
    """Raised to skip an experiment that the runtime or machine does not support."""


class Runtime:
    """Eager torch on the CPU: the reference for the other runtimes."""

    name = "torch"
    packages: tuple[str, ...] = ("torch", "keras")
    jax: Any = None  # the module, on JAX only
    xla: Any = None  # the module `torch_xla`, on PyTorch/XLA only
    platform = "cpu"
    _host_read_count = 0

    def __init__(self) -> None:
        import torch

        os.environ.update(KERAS_BACKEND="torch", KERAS_TORCH_DEVICE="cpu")
        self.xp: Any = torch  # `torch` or `jax.numpy`, for the API that they share
        self.device: Any = torch.device("cpu")
        self._track_host_reads(torch.Tensor)

    def begin_experiment(self) -> dict[str, Any]:
        """Resets the random generator and returns a new record for the experiment's metadata."""
        self.record: dict[str, Any] = {}
        self._rng = np.random.default_rng(0)
        return self.record

    @property
    def torch(self) -> ModuleType:
        """The `torch` module, for experiments on torch's own API."""
        if self.jax:
            raise NotRun("this is torch's API")
        return self.xp

    @property
    def ops(self) -> ModuleType:
        """`keras.ops`."""
        return self.import_module("keras").ops

    def import_module(self, name: str) -> ModuleType:
        """Imports `name`, or raises `NotRun` if it is not installed."""
        if not importlib.util.find_spec(name):
            raise NotRun(f"{name} is not installed")
        return importlib.import_module(name)

    def get_torchscript_function(self, name: str) -> Callable[..., Any]:
        """Returns `torch.jit.<name>`, or raises `NotRun` on a torch without TorchScript."""
        if not hasattr(self.torch.jit, name):
            raise NotRun(f"torch {self.torch.__version__} has no torch.jit.{name}")
        return getattr(self.torch.jit, name)

    def get_two_devices(self) -> list:
        """Returns two JAX accelerators, or else two virtual CPU devices."""
        devices = self.jax.devices() if self.jax.device_count() > 1 else self.jax.devices("cpu")
        self.record["emulated"] = devices[0].platform == "cpu"
        return devices[:2]

    def start_spmd(self) -> tuple[ModuleType, int]:
        """Enables SPMD, and returns PyTorch/XLA's SPMD module and the device count."""
        raise NotRun("needs XLA")

    def record_emulation(self) -> bool:
        """Records and returns whether this XLA runtime has to emulate a TPU."""
        self.record["emulated"] = self.name != "torch" and self.platform != "tpu"
        return self.record["emulated"]

    def make_tensor(self, values: ArrayLike) -> Tensor:
        """Copies `values` to the device. Python floats become float32."""
        return self.xp.tensor(values).to(self.device)

    def generate_array(self, *shape: int) -> np.ndarray:
        """Returns seeded float32 multiples of 1/8, which are exact in bfloat16."""
        return self._rng.integers(-8, 9, shape).astype("float32") / 8

    def generate_tensor(self, *shape: int) -> Tensor:
        """Returns the result of `generate_array` on the device."""
        return self.make_tensor(self.generate_array(*shape))

    def jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a step: eager on torch, `jax.jit` on JAX, one graph on PyTorch/XLA."""
        return function

    def run_on_two_replicas(self, function: Callable[..., Tensor], values: np.ndarray) -> list:
        """Calls `function(tensor, process_group)` on both rows of `values`, one per thread."""
        store = self.torch.distributed.HashStore()
        self.record["emulated"] = self.platform == "cpu"

        def run_replica(rank: int) -> Any:
            group = self._join_process_group(store, rank)
            return self.convert_to_python(self.jit(function)(self.make_tensor(values[rank]), group))

        with concurrent.futures.ThreadPoolExecutor(2) as executor:
            return list(executor.map(run_replica, range(2)))

    def iterate_steps(self) -> Iterator[int]:
        """Yields step indices, and records the compilations and host reads after warmup."""
        yield from range(WARMUP_STEPS)
        initial_counts = self._count_events()
        yield from range(WARMUP_STEPS, WARMUP_STEPS + COUNTED_STEPS)
        self.record |= {key: n - initial_counts[key] for key, n in self._count_events().items()}

    def convert_to_python(self, value: Any) -> Any:
        """Converts the tensors in `value` to Python lists and scalars."""
        if isinstance(value, list | tuple):
            return [self.convert_to_python(item) for item in value]
        return value.tolist() if hasattr(value, "tolist") else value

    def _join_process_group(self, store: Any, rank: int) -> Any:
        gloo = self.torch.distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        return gloo(store, rank, 2, options)

    def _track_host_reads(self, tensor_type: type) -> None:
        """Counts the calls that convert a tensor to Python scalars, until the process ends."""

        def call_and_count(tensor: Tensor, method: Callable, *args: Any) -> Any:
            self._host_read_count += 1
            return method(tensor, *args)

        for name in HOST_READ_METHODS:
            method = functools.partialmethod(call_and_count, getattr(tensor_type, name))
            setattr(tensor_type, name, method)

    def _count_events(self) -> dict[str, int]:
        dynamo = sys.modules.get("torch._dynamo")
        graph_count = dynamo.utils.counters["stats"]["unique_graphs"] if dynamo else 0
        return {"compilations": graph_count, "host_reads": self._host_read_count}


class TorchXla(Runtime):
    """PyTorch/XLA, on the device that `PJRT_DEVICE` names."""

    name = "torch_xla"
    packages = ("torch", "torch_xla", "keras")

    def __init__(self) -> None:
        os.environ.setdefault("PJRT_DEVICE", "CPU")
        os.environ.setdefault("CPU_NUM_DEVICES", "2")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # as on a TPU's host
        super().__init__()
        import torch_xla
        import torch_xla.debug.metrics

        os.environ["KERAS_TORCH_DEVICE"] = "xla"
        self.xla, self.device = torch_xla, self.xp.device("xla")
        self.platform = os.environ["PJRT_DEVICE"].lower()

    def jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run_step(*args: Any) -> Any:
            result = function(*args)
            self.xla.sync()
            return result

        return run_step

    def run_on_two_replicas(self, function: Callable[..., Tensor], values: np.ndarray) -> list:
        def trace_replica(*args: Any) -> Any:
            result = function(*args)
            # On the CPU the replicas deadlock until XLA aborts, even under `torch_xla.launch`.
            if self.platform == "cpu":
                raise NotRun("it is traced, but two replicas cannot meet on PyTorch/XLA's CPU")
            return result

        return super().run_on_two_replicas(trace_replica, values)

    def start_spmd(self) -> tuple[ModuleType, int]:
        self.xla.runtime.use_spmd()
        if (device_count := self.xla.runtime.global_runtime_device_count()) < 2:
            raise NotRun("needs two devices")
        self.record_emulation()
        return self.import_module("torch_xla.distributed.spmd"), device_count

    def convert_to_python(self, value: Any) -> Any:
        host_value = value.cpu() if self.xp.is_tensor(value) else value
        return super().convert_to_python(host_value)

    def _join_process_group(self, store: Any, rank: int) -> Any:
        from torch_xla.core import xla_model
        from torch_xla.distributed.xla_backend import ProcessGroupXla

        devices = xla_model.get_xla_supported_devices()[:2]
        if len(devices) < 2:
            raise NotRun("needs two devices")
        self.xla._XLAC._xla_set_default_device(devices[rank])  # for this thread
        xla_model.set_replication(self.xla.device(), devices)
        return ProcessGroupXla(store, rank, 2, None)

    def _count_events(self) -> dict[str, int]:
        names = {"compilations": "CompileTime", "host_reads": "TransferFromDeviceTime"}
        get_metric = self.xla.debug.metrics.metric_data
        return {key: (get_metric(name) or (0,))[0] for key, name in names.items()}


class Jax(Runtime):
    """JAX, on its default device."""

    name = "jax"
    packages = ("jax", "keras")

    def __init__(self) -> None:
        os.environ["KERAS_BACKEND"] = "jax"
        import jax

        from keras_nanochat import backends

        jax.config.update("jax_num_cpu_devices", 2)
        self.jax = jax
        self.xp = jax.numpy
        self.platform = backends.devices.get_device_info().platform
        self._track_host_reads(type(jax.numpy.zeros(())))

    def run_on_two_replicas(self, function: Callable[..., Tensor], values: np.ndarray) -> list:
        """Calls `function(array, axis_name)` on both rows of `values`, one per device."""
        mesh = self.jax.sharding.Mesh(self.get_two_devices(), ("replica",))
        spec = self.jax.sharding.PartitionSpec("replica")
        sharded_function = self.jax.shard_map(
            lambda row: function(row[0], "replica")[None], mesh=mesh, in_specs=spec, out_specs=spec
        )
        return self.jit(sharded_function)(values)

    def make_tensor(self, values: ArrayLike) -> Tensor:
        return self.jax.device_put(np.asarray(values))

    def jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.jax.jit(function)

    def _count_events(self) -> dict[str, int]:
        from keras_nanochat.backends.jax import compile_tracker

        compile_tracker.register_listener()  # The worker skips the package's `__init__`.
        return super()._count_events() | {"compilations": compile_tracker.get_compilation_count()}


def run_experiment(experiment: registry.Experiment, runtime: Runtime) -> dict[str, Any]:
    """Returns a record with the experiment's value, its error, or the reason it was skipped."""
    record = runtime.begin_experiment()
    try:
        record["value"] = runtime.convert_to_python(experiment.function(runtime))
    except NotRun as reason:
        return {"not_run": str(reason)}
    except Exception as error:
        lines = filter(None, re.sub(r"\x1b\[\d+m", "", str(error)).splitlines())
        # Keras prepends a header line to errors raised in a layer.
        message = next((line for line in lines if not line.startswith("Exception encountered")), "")
        record["error"] = f"{type(error).__name__}: {message}"
    return record


def run_worker(runtime_name: str, results_path: str, *names: str) -> None:
    """Writes the runtime's description as JSON, then one line per completed experiment."""
    runtime = {"torch": Runtime, "jax": Jax, "torch_xla": TorchXla}[runtime_name]()
    installed = filter(importlib.util.find_spec, runtime.packages)
    versions = {name: importlib.metadata.version(name) for name in installed}
    with open(results_path, "w", buffering=1) as file:
        print(json.dumps({"versions": versions, "platform": runtime.platform}), file=file)
        for name in names:
            print(json.dumps(run_experiment(registry.find_experiment(name), runtime)), file=file)
