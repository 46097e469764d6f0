"""A script that sets the Windows account's variables, and can put them back."""

from tuner.core.progress import Progress
from tuner.export.handover import EVERY_MODEL, Handover, comments
from tuner.system.quoting import POWERSHELL_NULL_ARGUMENT, powershell_ascii_string

_RUN = r"powershell -ExecutionPolicy Bypass -File .\tuned.ps1"
_HOW = (
    EVERY_MODEL,
    "Install: save this as tuned.ps1, quit Ollama, run",
    f"  {_RUN}",
    "  and start Ollama again from the Start menu.",
    "Undo, back to the values at the time of the study: the same, with",
    f"  {_RUN} -Undo",
    "The context length in the app's own settings outranks OLLAMA_CONTEXT_LENGTH.",
)
_APPLY = """\
$chosen = if ($Undo) { $before } else { $tuned }
foreach ($name in $chosen.Keys) {
    foreach ($scope in 'User', 'Process') {
        [Environment]::SetEnvironmentVariable($name, $chosen[$name], $scope)
    }
}
"""


def script(handover: Handover, progress: Progress) -> str:
    """In ASCII: Windows PowerShell reads other bytes by code page, where some are quotes."""
    tuned, own = handover.plain_variables(progress), handover.study.record.settings
    header = comments([*handover.header, *_HOW]).encode("ascii", "replace").decode()
    tables = _table("tuned", dict(tuned)) + _table("before", {n: own.get(n) for n in tuned})
    return f"{header}param([switch]$Undo)\n\n{tables}{_APPLY}"


def _table(name: str, values: dict[str, str | None]) -> str:
    rows = "".join(f"    '{key}' = {_literal(value)}\n" for key, value in values.items())
    return f"${name} = @{{\n{rows}}}\n"


def _literal(value: str | None) -> str:
    return POWERSHELL_NULL_ARGUMENT if value is None else powershell_ascii_string(value)
