"""Reads the GPUs through NVML. Every call can block, on a sick GPU for ever."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pynvml
import structlog

log = structlog.get_logger()

XID_FELL_OFF_THE_BUS = 79
# What a program can cause by itself, such as by a bad address. The card is fine (NVIDIA's Xid catalogue).
_APPLICATION_XIDS = {13, 31, 43, 45, 68, 109}
_MAX_EVENTS_PER_READING = 100
_MAX_XID = 999


class UnavailableError(Exception):
    pass


@dataclass
class Reading:
    """None is a value that this card or driver does not give."""

    index: str
    uuid: str
    name: str | None = None
    lost: bool = False
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    utilization_ratio: float | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    xids: dict[int, int] = field(default_factory=dict)
    pids: set[int] = field(default_factory=set)
    """As the host numbers them, even inside a container."""


class Card:
    """One GPU, and what NVML has reported of it so far."""

    def __init__(self, index: str, find_handle: Callable[[], Any]) -> None:
        self.index = index
        self._find_handle = find_handle
        self._lost = False
        self._events: Any = None
        self._xids = Counter[int]()
        self.fell_off = False
        self._handle: Any = None
        self.uuid = ""
        self._identify()

    def listen_for_xids(self) -> None:
        with suppress(pynvml.NVMLError):
            events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(self._handle, pynvml.nvmlEventTypeXidCriticalError, events)
            self._events = events

    def read(self) -> Reading:
        self._lost = False
        self._read_xids()
        self._identify()
        reading = Reading(self.index, self.uuid, xids=dict(self._xids))
        if self._handle:
            self._measure(self._handle, reading)
        reading.lost = self._lost or self.fell_off
        # Once the driver itself calls the card lost, it will also show when the card is back.
        self.fell_off &= not self._lost
        return reading

    def _identify(self) -> None:
        self._handle = self._handle or self._ask(self._find_handle)
        if self._handle and not self.uuid:
            self.uuid = self._ask(pynvml.nvmlDeviceGetUUID, self._handle) or ""

    def _measure(self, handle: Any, reading: Reading) -> None:
        ask = self._ask
        reading.name = ask(pynvml.nvmlDeviceGetName, handle)
        if memory := ask(pynvml.nvmlDeviceGetMemoryInfo, handle):
            reading.memory_used_bytes, reading.memory_total_bytes = memory.used, memory.total
        if rates := ask(pynvml.nvmlDeviceGetUtilizationRates, handle):
            reading.utilization_ratio = rates.gpu / 100
        reading.temperature_celsius = ask(
            pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU
        )
        if (milliwatts := ask(pynvml.nvmlDeviceGetPowerUsage, handle)) is not None:
            reading.power_watts = milliwatts / 1000
        reading.ecc_corrected, reading.ecc_uncorrected = (
            ask(pynvml.nvmlDeviceGetTotalEccErrors, handle, kind, pynvml.NVML_VOLATILE_ECC)
            for kind in (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
        )
        reading.pids = {
            process.pid for process in ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
        }

    def _read_xids(self) -> None:
        for _ in range(_MAX_EVENTS_PER_READING if self._events else 0):
            event = self._ask(pynvml.nvmlEventSetWait_v2, self._events, 0)
            if event is None:
                return
            xid = min(event.eventData, _MAX_XID)
            self._xids[xid] += 1
            self.fell_off |= xid == XID_FELL_OFF_THE_BUS
            log.warning("gpu_xid", gpu=self.index, xid=xid, application_can_cause=xid in _APPLICATION_XIDS)

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except pynvml.NVMLError as error:
            self._lost |= error.value == pynvml.NVML_ERROR_GPU_IS_LOST
            return None


def open_cards(wanted: tuple[str, ...] | None) -> list[Card]:
    """`wanted` holds indexes and UUIDs, which may be cut short as CUDA allows. None is every card."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise UnavailableError(str(error)) from None
    present = [Card(str(index), partial(pynvml.nvmlDeviceGetHandleByIndex, index)) for index in range(count)]
    cards = present if wanted is None else []
    for name in wanted or ():
        found = [card for card in present if name == card.index or card.uuid.startswith(name)]
        if name.startswith("MIG-"):
            found = [
                card for card in [Card(name, partial(pynvml.nvmlDeviceGetHandleByUUID, name))] if card.uuid
            ]
        if len(found) != 1:
            log.warning("gpu_not_found", gpu=name, message="Check TAILRACE_GPUS against `nvidia-smi -L`.")
        elif found[0] not in cards:
            cards += found
    for card in cards:
        card.listen_for_xids()
    return cards
