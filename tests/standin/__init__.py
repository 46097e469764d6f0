"""A stand-in `ollama` program that plays machines with GPUs. It shares no code with the tuner.

    program = standin.install(folder, "8gb", "0.24.0")
    standin.stock(store, "llama3.1:8b", "q4_K_M", "q8_0")

Its figures are invented to be plausible. They show how the tuner behaves, not how a card does.
"""

import json
import sys
from pathlib import Path

from tests.standin.machines import MACHINES
from tests.standin.store import combine, stock

__all__ = ["LISTS", "NEW", "OLD", "UNKNOWN", "combine", "install", "stock"]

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
    program = folder / "ollama"
    program.write_text(
        f"#!{sys.executable} -IS\n"
        f"import sys\nsys.path.insert(0, {str(Path(__file__).parents[2])!r})\n"
        f"from tests.standin.program import main\nmain(*{arguments})\n"
    )
    program.chmod(0o755)
    return program
