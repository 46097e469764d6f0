"""Text and variables written so that a shell, PowerShell or systemd reads them back unchanged."""

import os
import re
import shlex
import struct
import subprocess
from collections.abc import Iterable, Mapping

# As the argument of a .NET method, $null would arrive as an empty string.
POWERSHELL_NULL_ARGUMENT = "[NullString]::Value"

_POWERSHELL_QUOTE = re.compile("['\u2018-\u201b]")  # it takes curly quotes for quotes too
_POWERSHELL_BARE_WORD = re.compile(r"[\w.:/\\-]+")
_NOT_PRINTABLE_ASCII = re.compile(r"[^ -~]+")
_SYSTEMD_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "%": "%%", "\n": r"\n"})


def terminal_word(text: str) -> str:
    """For the user to paste on this machine: into PowerShell on Windows, or else a POSIX shell."""
    return powershell_word(text) if os.name == "nt" else posix_word(text)


def terminal_command(words: Iterable[str]) -> str:
    return " ".join(map(terminal_word, words))


def subprocess_word(text: str) -> str:
    """For a command line that is run with `shell=True`, which on Windows means cmd.exe."""
    return subprocess.list2cmdline([text]) if os.name == "nt" else posix_word(text)


def posix_word(text: str) -> str:
    return shlex.quote(text)


def posix_command(words: Iterable[str]) -> str:
    return shlex.join(words)


def powershell_word(text: str) -> str:
    """A command's argument, in quotes only where it needs them."""
    return text if _POWERSHELL_BARE_WORD.fullmatch(text) else powershell_string(text)


def powershell_string(text: str) -> str:
    return "'" + _POWERSHELL_QUOTE.sub(r"\g<0>\g<0>", text) + "'"


def powershell_ascii_string(text: str) -> str:
    """An expression for a script file, which Windows PowerShell reads by the local code page."""

    def by_number(match: re.Match[str]) -> str:
        units = struct.iter_unpack("<H", match[0].encode("utf-16-le", "surrogatepass"))
        characters = " + ".join(f"[char]0x{unit:X}" for (unit,) in units)
        return f"' + {characters} + '"

    return "'" + _NOT_PRINTABLE_ASCII.sub(by_number, text.replace("'", "''")) + "'"


def powershell_lines(changes: Mapping[str, str | None]) -> list[str]:
    """They set variables in one window. Here and below, None removes one."""
    texts = {n: "$null" if v is None else powershell_string(v) for n, v in changes.items()}
    return [f"$env:{name} = {text}" for name, text in texts.items()]


def windows_account_lines(changes: Mapping[str, str | None]) -> list[str]:
    lines = []
    for name, value in changes.items():
        text = POWERSHELL_NULL_ARGUMENT if value is None else powershell_string(value)
        arguments = f"{powershell_string(name)}, {text}, 'User'"
        lines.append(f"[Environment]::SetEnvironmentVariable({arguments})")
    return lines


def launchctl_lines(changes: Mapping[str, str | None]) -> list[str]:
    words = (["unsetenv", n] if v is None else ["setenv", n, v] for n, v in changes.items())
    return [posix_command(["launchctl", *rest]) for rest in words]


def systemd_environment(name: str, value: str) -> str:
    """A unit's line that sets one variable. `$` means nothing there, and so stays as it is."""
    return f'Environment="{name}={value.translate(_SYSTEMD_ESCAPES)}"'
