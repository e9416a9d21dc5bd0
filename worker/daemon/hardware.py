"""This machine's hardware and load, in the shapes that coordinators expect."""

import contextlib
import datetime
import platform
from time import monotonic
from typing import Any

import psutil
import pynvml

_FRESH_SECONDS = 1


class Hardware:
    def __init__(self) -> None:
        self._gpus = _find_gpus()
        self._load: dict[str, Any] = {}
        self._stale_at = 0.0
        psutil.cpu_percent()  # It measures from one call to the next.

    def describe(self) -> dict[str, Any]:
        uname = platform.uname()
        frequency = None
        with contextlib.suppress(OSError, NotImplementedError, AttributeError):
            frequency = psutil.cpu_freq()
        driver, gpus = None, []
        with contextlib.suppress(pynvml.NVMLError):
            driver = pynvml.nvmlSystemGetDriverVersion() if self._gpus else None
            gpus = [
                {"name": pynvml.nvmlDeviceGetName(gpu), "total_memory": _memory(gpu)[1]}
                for gpu in self._gpus
            ]
        return {
            "uname_sysname": uname.system,
            "uname_release": uname.release,
            "uname_version": uname.version,
            "uname_machine": uname.machine,
            "uname_processor": uname.processor,
            "cpu_count_physical": psutil.cpu_count(logical=False) or 0,
            "cpu_count_logical": psutil.cpu_count() or 0,
            "cpu_freq_max": frequency.max if frequency else 0.0,
            "cpu_freq_min": frequency.min if frequency else 0.0,
            "mem_total": psutil.virtual_memory().total,
            "swap_total": psutil.swap_memory().total,
            "nvidia_driver_version": driver,
            "gpus": gpus,
        }

    def load(self) -> dict[str, Any]:
        """At most a second old, because every answer's last frame carries it."""
        if monotonic() >= self._stale_at:
            self._stale_at = monotonic() + _FRESH_SECONDS
            self._load = {
                "created_at": datetime.datetime.now(datetime.UTC).replace(tzinfo=None).isoformat(),
                "cpu_usage": psutil.cpu_percent(),
                "mem_usage": psutil.virtual_memory().percent,
                "swap_usage": psutil.swap_memory().percent,
                "gpus": [_gpu_load(gpu) for gpu in self._gpus] or None,
            }
        return self._load


def _find_gpus() -> list[Any]:
    gpus = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # A sandbox may allow only some.
                gpus.append(pynvml.nvmlDeviceGetHandleByIndex(index))
    return gpus


def _memory(gpu: Any) -> tuple[int, int]:
    """Used and total bytes; zeros where the driver does not tell, as with unified memory."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu)
    except pynvml.NVMLError:
        return 0, 0
    return memory.used, memory.total


def _gpu_load(gpu: Any) -> dict[str, float]:
    usage = 0
    with contextlib.suppress(pynvml.NVMLError):  # MIG partitions do not report it.
        usage = pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu
    return {"gpu_usage": usage, "mem_usage": _memory(gpu)[0]}
