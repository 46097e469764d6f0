"""A GPU, as a server found it."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# By library, the variables that choose among its devices. The first that is set counts.
SELECTING = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": (
        *("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
        *("GPU_DEVICE_ORDINAL", "CUDA_VISIBLE_DEVICES"),
    ),
    "vulkan": ("GGML_VK_VISIBLE_DEVICES",),
}
_SHORT_UUID = 12


@dataclass(frozen=True)
class Device:
    number: str  # from 0.30 only its place among the visible ones, so never a name for it
    selector: str  # what its library's variable calls it: a number on the machine, or a UUID
    name: str
    backend: str  # Ollama's word for the library
    label: str  # as in CUDA0; empty before 0.12
    bus: str
    total_bytes: int
    free_bytes: int

    @property
    def library(self) -> str:
        """Such as cuda, rocm, metal, vulkan or rpc."""
        # For one that Ollama has no word for, it repeats the device's description.
        unnamed = self.label and self.backend == self.name
        return (self.label.rstrip("0123456789") if unnamed else self.backend).lower()

    @property
    def id(self) -> str:
        return self.selector if self.library in SELECTING else self.label or self.selector

    @property
    def short_id(self) -> str:
        """CUDA takes the start of a UUID for the whole."""
        is_uuid = self.library == "cuda" and self.id.startswith("GPU-")
        return self.id[:_SHORT_UUID] if is_uuid else self.id


def selecting_variable(library: str, variables: Mapping[str, str], *, windows: bool = False) -> str:
    """The one that the selectors of a server with these variables are values of."""
    names = SELECTING[library]
    if library == "rocm" and (windows or sys.platform == "win32"):
        names = names[1:]  # it has no ROCr
    return next((name for name in names if variables.get(name)), names[0])


def working_together(devices: Sequence[Device]) -> list[Device]:
    """Ollama keeps a model within one library, and may list a card under two."""
    return [device for device in devices if device.library == devices[0].library]
