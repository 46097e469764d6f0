"""Where Wine 8 differs from Windows, this has it do what Microsoft documents."""

import ctypes
import os

from colorama import ansitowin32
from psutil import _psutil_windows

kernel = ctypes.WinDLL("kernel32")
kernel.OpenProcess.restype = ctypes.c_void_p
hard_link = os.link


def symlink(*arguments, **options):
    """Wine reports success, and makes nothing. An ordinary account is refused."""
    raise ctypes.WinError(1314)  # ERROR_PRIVILEGE_NOT_HELD


def link(source, target, **options):
    """Wine's drives share one file system."""
    if len({os.path.splitdrive(os.path.abspath(path))[0] for path in (source, target)}) > 1:  # noqa: PTH100
        raise ctypes.WinError(17)  # ERROR_NOT_SAME_DEVICE
    hard_link(source, target, **options)


def exe(pid):
    """Wine lacks the call by which psutil asks for a process's program."""
    handle = ctypes.c_void_p(kernel.OpenProcess(0x1000, False, pid))
    name, size = ctypes.create_unicode_buffer(2**15), ctypes.c_ulong(2**15)
    is_found = kernel.QueryFullProcessImageNameW(handle, 0, name, ctypes.byref(size))
    kernel.CloseHandle(handle)
    if not is_found:
        raise ProcessLookupError
    return name.value


# Wine's console agrees to take escape codes, and then prints them. Windows' older one refuses.
ansitowin32.enable_vt_processing = lambda descriptor: False
os.symlink, os.link, _psutil_windows.proc_exe = symlink, link, exe
