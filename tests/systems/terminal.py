"""Runs a command in a Windows console that this script was given, as a person would.

Each byte of standard input is a Ctrl-C. At the end it prints the exit status and the screen.
"""

import ctypes
import json
import msvcrt
import os
import signal
import subprocess
import sys
import threading

kernel = ctypes.windll.kernel32


def press_ctrl_c():
    while os.read(0, 1):
        kernel.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)


def text_of(screen):
    handle = ctypes.c_void_p(msvcrt.get_osfhandle(screen))
    shape = (ctypes.c_short * 11)()
    kernel.GetConsoleScreenBufferInfo(handle, shape)
    width, _, _, last_row = shape[:4]
    cells = ctypes.create_unicode_buffer(width * (last_row + 1) + 1)
    count = ctypes.c_ulong()
    kernel.ReadConsoleOutputCharacterW(handle, cells, len(cells) - 1, 0, ctypes.byref(count))
    return "\n".join(cells[at : at + width].rstrip() for at in range(0, count.value, width))


kernel.SetConsoleCtrlHandler(None, False)  # a child inherits that Ctrl-C is ignored
signal.signal(signal.SIGINT, lambda *_: None)
screen, keys = os.open("CONOUT$", os.O_RDWR), os.open("CONIN$", os.O_RDWR)
command = subprocess.Popen(sys.argv[1:], stdin=keys, stdout=screen, stderr=screen)
threading.Thread(target=press_ctrl_c, daemon=True).start()
print(json.dumps({"status": command.wait(), "screen": text_of(screen)}))
