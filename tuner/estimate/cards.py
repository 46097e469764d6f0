"""Common GPUs, and reading a description of some.

The figures are nominal, as compiled in github.com/Marius-brt/VRAM-Calculator (gpus.json).
"""

import re
from dataclasses import replace

from tuner.core.errors import BadInput, did_you_mean
from tuner.core.sizing import GIB, Card

MAX_CARDS = 64
USABLE = 0.985  # of the memory on the box; the driver keeps the rest
_APPLE_USABLE = 0.75  # what Metal lets a program have of unified memory

# GB, GB/s and dense FP16 TFLOPS. Where a short name fits several rows, it means the first.
_HBM = {
    "H100 SXM": (80, 3350, 989),
    "H100 PCIe": (80, 2000, 756),
    "H100 NVL": (94, 3900, 835),
    "H200 SXM": (141, 4800, 989),
    "B200": (180, 8000, 2250),
    "A100 SXM 80GB": (80, 2039, 312),
    "A100 PCIe 80GB": (80, 1935, 312),
    "A100 40GB": (40, 1555, 312),
    "V100 32GB": (32, 900, 125),
    "V100 16GB": (16, 900, 125),
    "MI300X": (192, 5300, 1307),
    "MI210": (64, 1638, 181),
}
_OTHER = {
    "RTX PRO 6000 Blackwell": (96, 1792, 500),
    "RTX 6000 Ada": (48, 960, 364),
    "RTX A6000": (48, 768, 155),
    "RTX A5000": (24, 768, 111),
    "RTX A4000": (16, 448, 77),
    "L40S": (48, 864, 362),
    "A40": (48, 696, 150),
    "A10": (24, 600, 125),
    "A10G": (24, 600, 70),
    "L4": (24, 300, 121),
    "T4": (16, 320, 65),
    "GB10": (128, 273, 100),
    "RTX 5090": (32, 1792, 209),
    "RTX 5080": (16, 960, 113),
    "RTX 5070 Ti": (16, 896, 88),
    "RTX 5070": (12, 672, 62),
    "RTX 5060 Ti": (16, 448, 47),
    "RTX 4090": (24, 1008, 165),
    "RTX 4080": (16, 717, 97),
    "RTX 4080 SUPER": (16, 736, 104),
    "RTX 4070": (12, 504, 58),
    "RTX 4070 SUPER": (12, 504, 71),
    "RTX 4070 Ti": (12, 504, 80),
    "RTX 4070 Ti SUPER": (16, 672, 88),
    "RTX 4060": (8, 272, 30),
    "RTX 4060 Ti": (16, 288, 44),
    "RTX 3090": (24, 936, 71),
    "RTX 3090 Ti": (24, 1008, 80),
    "RTX 3080": (10, 760, 60),
    "RTX 3070": (8, 448, 41),
    "RTX 3060": (12, 360, 25),
    "RTX 2080 Ti": (11, 616, 27),
    "RX 9070 XT": (16, 640, 97),
    "RX 7900 XTX": (24, 960, 123),
    "RX 7900 XT": (20, 800, 103),
    "RX 7800 XT": (16, 624, 74),
    "Radeon 8060S": (96, 256, 59),
    "M1 Max": (32, 400, 10.4),
    "M1 Ultra": (64, 800, 20.8),
    "M2 Pro": (16, 200, 6.8),
    "M2 Max": (32, 400, 13.6),
    "M2 Ultra": (64, 800, 27.2),
    "M3 Pro": (18, 150, 7.4),
    "M3 Max": (48, 400, 16.4),
    "M3 Ultra": (96, 819, 24.6),
    "M4": (16, 120, 4.3),
    "M4 Pro": (24, 273, 9.2),
    "M4 Max": (48, 546, 18.4),
    "M5": (16, 153, 15),
}
# GeForce cards are listed at their rate for 32-bit sums. llama.cpp's 16-bit sums run at twice that.
TABLE = {
    name: (size, bandwidth, tflops * (2 if re.match(r"RTX [2-5]0[5-9]0", name) else 1))
    for name, (size, bandwidth, tflops) in (_HBM | _OTHER).items()
}
_FILLER = {"nvidia", "geforce", "tesla", "amd", "radeon", "instinct", "apple", "generation"}
_FILLER |= {"rtx", "rx", "graphics", "workstation", "edition"}
_NUMBER = r"(\d+(?:\.\d+)?)\s*"
_FIGURES = (r"GB/s", r"TB/s", r"TFLOPS", r"Gi?B")
_EXAMPLE = '"4xH100 SXM", "RTX 4090 + RTX 3060", or figures: "2x 32GB 900GB/s 120TFLOPS"'


def identify(name: str, memory_bytes: int, id: str = "") -> Card:
    """A card as its driver names it. A laptop's or a MIG slice is not its namesake."""
    row = _row(name)
    if row is None:
        return Card(name, memory_bytes, id=id)
    return Card(name, memory_bytes, *TABLE[row][1:], hbm=row in _HBM, id=id)


def described(text: str) -> list[Card]:
    if text.strip().lower() in ("none", "cpu"):
        return []
    cards: list[Card] = []
    for part in re.split(r"[+,]", text):
        match = re.fullmatch(
            r"\s*(?:(\d{1,9})\s*[x×*]\s*)?(.*?)(?:\s+[x×]\s*(\d{1,9}))?\s*", part, re.I | re.S
        )
        assert match
        count = int(match[1] or match[3] or 1)
        if not 0 < count <= MAX_CARDS - len(cards):
            raise BadInput(f"--gpus takes from 1 to {MAX_CARDS} cards, or `none`.")
        cards += [_described(match[2])] * count
    return [replace(card, id=str(number)) for number, card in enumerate(cards)]


def _described(text: str) -> Card:
    name, found = text, []
    for unit in _FIGURES:
        match = re.search(rf"(?<![\w.]){_NUMBER}{unit}", name, re.I)
        found.append(float(match[1]) if match else 0)
        name = name.replace(match[0], " ") if match else name
    gb_s, tb_s, tflops, gigabytes = found
    row = _row(f"{name} {gigabytes:g}GB" if gigabytes else name)
    known = TABLE[row] if row else (0, 0, 0)
    size, bandwidth = gigabytes or known[0], gb_s or tb_s * 1000 or known[1]
    if not (size and bandwidth and (tflops or row)):
        raise BadInput(
            f"The GPU {text!r} is not in the table, and needs its memory, bandwidth and "
            f"arithmetic.{did_you_mean(name.strip().upper(), TABLE)} Write {_EXAMPLE}. "
            "`tune plan --list` shows the table."
        )
    usable = _APPLE_USABLE if re.match(r"M\d\b", row or "") else USABLE
    label = row if row and not any(found) else " ".join(text.split())
    hbm = row in _HBM or "hbm" in name.lower()
    return Card(label, round(size * GIB * usable), bandwidth, tflops or known[2], hbm)


def _words(name: str) -> tuple[set[str], set[str]]:
    """Those that name the chip, and those that tell its variants apart."""
    name = re.sub(r"sxm\d|hbm3e?", "sxm", name.lower())
    name = re.sub(r"\b(rtx|rx)(?=\d)|(?<=\d)(?=ti\b|xtx?\b|super\b)", " ", name)
    words = set(re.findall(r"[a-z0-9.]+", name)) - _FILLER
    variant = {word for word in words if re.fullmatch(r"sxm|pcie|nvl|[\d.]+gb", word)}
    return words - variant, variant


def _row(name: str) -> str | None:
    chip, variant = _words(name)

    def agreement(row: str) -> int:
        return 2 * (f"{TABLE[row][0]}gb" in variant) + len(_words(row)[1] & variant)

    return max((row for row in TABLE if _words(row)[0] == chip), key=agreement, default=None)
