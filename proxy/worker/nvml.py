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
# Kubernetes' device plugin also passes over 109, for which the catalogue prescribes a reset.
_APPLICATION_XIDS = {13, 31, 43, 45, 68}
_FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "the driver cannot reach it",
    pynvml.NVML_ERROR_RESET_REQUIRED: "the driver asks for a reset",
}
# Numbers, because older releases of nvidia-ml-py lack the names.
_RECOVERY_ACTION_FIELD = 230
# The other actions ask for a drain or concern the fabric. Work on the card can go on meanwhile.
_FATAL_RECOVERY_ACTIONS = {
    1: "the driver asks for a reset",
    2: "the driver asks for a reboot",
    6: "the driver asks for a reset of its bus",
    7: "the driver asks for a reboot",
}
_NO_INSTANCE = 0xFFFFFFFF
_MAX_EVENTS_PER_READING = 100
_MAX_XID = 999

_Place = tuple[int, str | None]
"""A card's index, with the UUID of a MIG device on it."""


class UnavailableError(Exception):
    """NVML cannot be used."""


class NotInstalledError(UnavailableError):
    """As on any machine without an NVIDIA driver."""


@dataclass
class Reading:
    """None is a value that this card or driver does not give."""

    index: str
    uuid: str
    name: str | None = None
    lost: bool = False
    fault: str | None = None
    """Why the card counts as lost."""
    recovery_action: int | None = None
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
        self.uuid = ""
        self.fell_off = False
        self._find_handle = find_handle
        self._handle: Any = None
        self._board: Any = None
        """The physical card, which differs from the handle for a MIG device."""
        self._instance: tuple[int | None, int | None] = (None, None)
        self._name: str | None = None
        self._fault: str | None = None
        self._events: Any = None
        self._listening = False
        self.xids = Counter[int]()
        self._last = Reading(index, "")
        self._identify()

    @property
    def is_lost(self) -> bool:
        return self._fault is not None

    def read(self) -> Reading:
        self._fault = None
        self._identify()
        self._read_xids()
        reading = Reading(self.index, self.uuid, self._name, xids=dict(self.xids))
        if self._handle:
            self._measure(self._handle, reading)
            self._measure_board(self._board, reading)
            if reading.memory_total_bytes is None and not self._fault:
                self._look_up()
        reading.fault = self._fault or ("it fell off the bus" if self.fell_off else None)
        reading.lost = reading.fault is not None
        # Once the driver itself calls the card lost, it will also show when the card is back.
        self.fell_off &= not self._fault
        self._log_changes(reading)
        return reading

    def close(self) -> None:
        if self._events:
            self._ask(pynvml.nvmlEventSetFree, self._events)

    def _identify(self) -> None:
        self._handle = self._handle or self._look_up()
        if not self._handle:
            return
        self.uuid = self.uuid or self._ask(pynvml.nvmlDeviceGetUUID, self._handle) or ""
        self._name = self._name or self._ask(pynvml.nvmlDeviceGetName, self._handle)
        if not self.index.startswith("MIG-"):
            self._board = self._handle
        elif not self._board:
            self._board = self._ask(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, self._handle)
            self._instance = (
                self._ask(pynvml.nvmlDeviceGetGpuInstanceId, self._handle),
                self._ask(pynvml.nvmlDeviceGetComputeInstanceId, self._handle),
            )

    def _look_up(self) -> Any:
        """UNKNOWN means a dead card only here. From other calls it can be one broken sensor."""
        try:
            return self._find_handle()
        except pynvml.NVMLError as error:
            unknown = error.value == pynvml.NVML_ERROR_UNKNOWN
            self._fault = "the driver cannot open it" if unknown else _FAULTS.get(error.value)
            return None

    def _measure(self, handle: Any, reading: Reading) -> None:
        ask, memory_info = self._ask, pynvml.nvmlDeviceGetMemoryInfo
        # The first version counts what the driver reserves as used, so it is for old drivers only.
        if memory := ask(memory_info, handle, pynvml.nvmlMemory_v2) or ask(memory_info, handle):
            reading.memory_used_bytes, reading.memory_total_bytes = memory.used, memory.total
        if rates := ask(pynvml.nvmlDeviceGetUtilizationRates, handle):
            reading.utilization_ratio = rates.gpu / 100
        reading.pids = {
            process.pid for process in ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
        }

    def _measure_board(self, board: Any, reading: Reading) -> None:
        if not board:
            return
        ask = self._ask
        # Old drivers and bindings lack the first, and CUDA 14 drops the second.
        for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"):
            if reading.temperature_celsius is None and (function := getattr(pynvml, name, None)):
                reading.temperature_celsius = ask(function, board, pynvml.NVML_TEMPERATURE_GPU)
        if (milliwatts := ask(pynvml.nvmlDeviceGetPowerUsage, board)) is not None:
            reading.power_watts = milliwatts / 1000
        reading.ecc_corrected, reading.ecc_uncorrected = (
            ask(pynvml.nvmlDeviceGetTotalEccErrors, board, kind, pynvml.NVML_VOLATILE_ECC)
            for kind in (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
        )
        # The call succeeds for a field that the driver does not know. Each field has a status of its own.
        fields = ask(pynvml.nvmlDeviceGetFieldValues, board, [_RECOVERY_ACTION_FIELD])
        if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS:
            action = reading.recovery_action = fields[0].value.uiVal
            self._fault = self._fault or _FATAL_RECOVERY_ACTIONS.get(action)

    def _read_xids(self) -> None:
        # These calls give GPU_IS_LOST when any card is lost, so their errors say nothing about this one.
        with suppress(pynvml.NVMLError):
            if self._board and not self._listening:
                self._events = self._events or pynvml.nvmlEventSetCreate()
                pynvml.nvmlDeviceRegisterEvents(
                    self._board, pynvml.nvmlEventTypeXidCriticalError, self._events
                )
                self._listening = True
            for _ in range(_MAX_EVENTS_PER_READING if self._listening else 0):
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
                if event.eventData == XID_FELL_OFF_THE_BUS or not self._is_for_another_instance(event):
                    self._count(min(event.eventData, _MAX_XID))

    def _is_for_another_instance(self, event: Any) -> bool:
        named = (event.gpuInstanceId, event.computeInstanceId)
        return any(
            ours is not None and theirs not in (ours, _NO_INSTANCE)
            for ours, theirs in zip(self._instance, named, strict=True)
        )

    def _count(self, xid: int) -> None:
        self.xids[xid] += 1
        self.fell_off |= xid == XID_FELL_OFF_THE_BUS
        log.warning("gpu_xid", gpu=self.index, xid=xid, application_can_cause=xid in _APPLICATION_XIDS)

    def _log_changes(self, reading: Reading) -> None:
        last, self._last = self._last, reading
        if reading.lost and not last.lost:
            log.error("gpu_lost", gpu=self.index, fault=reading.fault)
        if reading.recovery_action and reading.recovery_action != last.recovery_action:
            log.warning(
                "gpu_needs_recovery",
                gpu=self.index,
                recovery_action=reading.recovery_action,
                message="`nvidia-smi -q` names the action under GPU Recovery Action.",
            )

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        """For calls about this card alone, whose errors are this card's."""
        try:
            return function(*arguments)
        except pynvml.NVMLError as error:
            self._fault = self._fault or _FAULTS.get(error.value)
            return None


def is_named(name: str, index: str, uuid: str) -> bool:
    """A UUID may be cut short, as CUDA allows."""
    return name == index or uuid.startswith(name)


def open_cards(wanted: tuple[str, ...] | None) -> list[Card]:
    """`wanted` holds indexes and UUIDs. None is every card.

    A card cannot be reset while a process has taken its handle, so no other card's is kept.
    """
    places = _search([name for name in wanted or () if not name.isdecimal()])
    indexes: dict[str, _Place] = {str(index): (index, None) for index in range(_start())}
    cards: dict[str, Card] = {}
    for name in indexes if wanted is None else wanted:
        if not (place := indexes.get(name) or places.get(name)):
            log.warning("gpu_not_found", gpu=name, message="Check TAILRACE_GPUS against `nvidia-smi -L`.")
            continue
        index, mig_uuid = place
        label = name if mig_uuid else str(index)
        cards[label] = cards.get(label) or Card(label, partial(_handle_of, index, mig_uuid))
    return list(cards.values())


def close_cards(cards: list[Card]) -> None:
    """Undoes one `open_cards`. NVML lets go of the cards when the last is undone."""
    for card in cards:
        card.close()
    with suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()


def _start() -> int:
    """Returns the number of cards, and opens none."""
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError as error:
        is_absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        raise (NotInstalledError if is_absent else UnavailableError)(str(error)) from None


def _search(uuids: list[str]) -> dict[str, _Place | None]:
    """A search opens the cards that it passes, so it has a use of NVML to itself."""
    if not uuids:
        return {}
    count = _start()
    try:
        return {uuid: _place_of(uuid, count) for uuid in uuids}
    finally:
        close_cards([])


def _place_of(uuid: str, count: int) -> _Place | None:
    with suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        if not uuid.startswith("MIG-"):
            return pynvml.nvmlDeviceGetIndex(handle), None
        board = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
        return pynvml.nvmlDeviceGetIndex(board), pynvml.nvmlDeviceGetUUID(handle)
    if not uuid.startswith("GPU-"):
        return None
    # NVML's own search takes no UUID that is cut short, and fails when any card is lost.
    present = [Card(str(index), partial(_handle_of, index, None)) for index in range(count)]
    found = [card for card in present if card.uuid.startswith(uuid)]
    # A card that is already lost does not give its UUID.
    found = found or [card for card in present if not card.uuid and card.is_lost]
    return (int(found[0].index), None) if len(found) == 1 else None


def _handle_of(index: int, mig_uuid: str | None) -> Any:
    board = pynvml.nvmlDeviceGetHandleByIndex(index)
    if mig_uuid is None:
        return board
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(board)):
        with suppress(pynvml.NVMLError):  # an empty slot
            device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(board, slot)
            if pynvml.nvmlDeviceGetUUID(device) == mig_uuid:
                return device
    return None
