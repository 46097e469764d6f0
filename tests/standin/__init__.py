"""A stand-in `ollama` program that plays machines with GPUs. It shares no code with the tuner.

    program = standin.install(folder, "8gb", "0.24.0")
    standin.stock(store, "llama3.1:8b", "q4_K_M", "q8_0")

Its figures are invented to be plausible. They show how the tuner behaves, not how a card does.
"""

import io
import json
import sys
import zipfile
from importlib import resources
from pathlib import Path

from tests.standin.machines import MACHINES
from tests.standin.store import as_pulled, combine, stock

__all__ = ["LISTS", "NEW", "OLD", "UNKNOWN", "as_pulled", "combine", "install", "stock"]

OLD, NEW = "0.24.0", "0.32.15"
LISTS = "0.40.0"  # with the newer layout of the store, and a model for each runner
UNKNOWN = "0.99.0"  # whose log says nothing that the tuner knows


def install(folder, machine, version=OLD, speed=20.0):
    """Write the program. Its simulated seconds pass `speed` times faster than real ones."""
    folder = Path(folder)
    (folder / "gpus").mkdir(parents=True, exist_ok=True)
    (folder / "gpus" / "cards").write_text(
        "".join(
            f"{card.uuid} {card.mib} {card.taken_mib} 0 {card.name}\n"
            for card in MACHINES[machine].cards
            if card.library == "CUDA"
        )
    )
    arguments = json.dumps([machine, version, speed, str(folder / "gpus")])
    script = (
        f"import sys\nsys.path.insert(0, {str(Path(__file__).parents[2])!r})\n"
        f"from tests.standin.program import main\nmain(*{arguments})\n"
    )
    if sys.platform == "win32":
        (program := folder / "ollama.exe").write_bytes(_windows_program(script))
        return program
    program = folder / "ollama"
    program.write_text(f"#!{sys.executable} -IS\n{script}")
    program.chmod(0o755)
    return program


def _windows_program(script):
    """As pip makes one: distlib's launcher, the line that names Python, and the script zipped."""
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr("__main__.py", script)
    launcher = (resources.files("distlib") / "t64.exe").read_bytes()
    return launcher + f'#!"{sys.executable}" -IS\n'.encode() + zipped.getvalue()
