"""Stands in for nvidia-ml-py. The cards are a JSON list in the file that STAND_IN_NVML names."""

# ruff: noqa: N802, N803, N816  # the names are NVIDIA's

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

NVML_ERROR_NOT_SUPPORTED = 3
NVML_ERROR_DRIVER_NOT_LOADED = 9
NVML_ERROR_TIMEOUT = 10
NVML_ERROR_GPU_IS_LOST = 15
NVML_TEMPERATURE_GPU = 0
NVML_MEMORY_ERROR_TYPE_CORRECTED = 0
NVML_MEMORY_ERROR_TYPE_UNCORRECTED = 1
NVML_VOLATILE_ECC = 0
nvmlEventTypeXidCriticalError = 8


class NVMLError(Exception):
    def __init__(self, value):
        self.value = value


def _cards():
    return json.loads(Path(os.environ["STAND_IN_NVML"]).read_text())


def _read(handle, key):
    while (card := _cards()[handle.index]).get("hangs"):
        time.sleep(0.05)
    if card.get("lost"):
        raise NVMLError(NVML_ERROR_GPU_IS_LOST)
    if key not in card:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return card[key]


def nvmlInit():
    if not Path(os.environ["STAND_IN_NVML"]).exists():
        raise NVMLError(NVML_ERROR_DRIVER_NOT_LOADED)


def nvmlDeviceGetCount():
    return len(_cards())


def nvmlDeviceGetHandleByIndex(index):
    handle = SimpleNamespace(index=index)
    _read(handle, "uuid")
    return handle


def nvmlDeviceGetUUID(handle):
    return _read(handle, "uuid")


def nvmlDeviceGetName(handle):
    return _read(handle, "name")


def nvmlDeviceGetMemoryInfo(handle, version=None):
    return SimpleNamespace(used=_read(handle, "used"), total=_read(handle, "total"))


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=_read(handle, "percent"))


def nvmlDeviceGetTemperature(handle, sensor):
    return _read(handle, "celsius")


def nvmlDeviceGetPowerUsage(handle):
    return _read(handle, "milliwatts")


def nvmlDeviceGetTotalEccErrors(handle, errorType, counterType):
    return _read(handle, "ecc")[errorType]


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [SimpleNamespace(pid=pid) for pid in _read(handle, "pids")]


def nvmlEventSetCreate():
    return SimpleNamespace(delivered=0)


def nvmlDeviceRegisterEvents(handle, eventTypes, eventSet):
    if handle is None:
        raise NVMLError(NVML_ERROR_GPU_IS_LOST)
    eventSet.index = handle.index


def nvmlEventSetWait_v2(eventSet, timeoutms):
    waiting = _cards()[eventSet.index].get("xids", [])[eventSet.delivered :]
    if not waiting:
        raise NVMLError(NVML_ERROR_TIMEOUT)
    eventSet.delivered += 1
    return SimpleNamespace(eventData=waiting[0])
