"""What admission keeps over a restart: the operator's gate, and which models have workers."""

import asyncio
import logging
from pathlib import Path

from pydantic import BaseModel, ValidationError

from kvtier.core.errors import StartupError, Unavailable
from kvtier.files import replace_file
from kvtier.policy.admission.admission import Admission, Gate

log = logging.getLogger(__name__)

_FORMAT = 1


class _Versioned(BaseModel):
    version: int = _FORMAT


class AdmissionState(_Versioned):
    gate: Gate = "auto"
    models: list[str] = []


class StateFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "admission.json"
        self._turn = asyncio.Lock()
        self.state = self._read()

    def _read(self) -> AdmissionState:
        try:
            data = self._path.read_bytes()
            if (version := _Versioned.model_validate_json(data).version) > _FORMAT:
                raise StartupError(
                    f"{self._path} has format {version}, from a newer kvtier; upgrade, or delete it"
                )
            return AdmissionState.model_validate_json(data)
        except FileNotFoundError:
            return AdmissionState()
        except (OSError, ValidationError):
            log.warning("%s can't be read, so the gate is on auto", self._path)
            return AdmissionState()

    async def keep(self, admission: Admission, gate: Gate | None = None) -> None:
        """Write the state down, if it has changed. A new `gate` holds once that is done."""
        async with self._turn:
            models = admission.models.items()
            state = AdmissionState(
                gate=gate or admission.gate,
                models=sorted(name for name, model in models if model.has_workers),
            )
            if state != self.state:
                await asyncio.to_thread(self._write, state)
                self.state, admission.gate = state, state.gate

    def _write(self, state: AdmissionState) -> None:
        try:
            replace_file(self._path, state.model_dump_json())
        except OSError as error:
            raise Unavailable(f"can't write {self._path}: {error.strerror}") from None
