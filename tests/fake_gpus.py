"""An `nvidia-smi` that answers as the real one does, for machines that we do not have."""

import os
import shlex
from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    capability: str
    mebibytes: str
    profiles: tuple[str, ...] = ()  # its MIG instances


GTX_1080_TI = Card("NVIDIA GeForce GTX 1080 Ti", "6.1", "11264")
V100 = Card("Tesla V100-SXM2-16GB", "7.0", "16384")
A100_IN_SLICES = Card("NVIDIA A100-SXM4-40GB", "8.0", "40960", ("3g.20gb", "1g.5gb"))
H100 = Card("NVIDIA H100 80GB HBM3", "9.0", "81559")
B200 = Card("NVIDIA B200", "10.0", "183359")


def _printing(lines):
    return "".join(f"echo {shlex.quote(line)}; " for line in lines)


def show_gpus(monkeypatch, folder, cards, driver="580.65.06"):
    """Card 1 has the UUID GPU-ab1f-77, and its instance 0 MIG-cd10-77. Drivers before 510 know no `compute_cap`."""
    listing, full, old = [], [], []
    for at, card in enumerate(cards):
        uuid = f"GPU-ab{at}f-77"
        full.append(f"{card.name}, {card.capability}, {card.mebibytes}, {uuid}")
        old.append(f"{card.name}, {card.mebibytes}, {uuid}")
        listing.append(f"GPU {at}: {card.name} (UUID: {uuid})")
        for slot, profile in enumerate(card.profiles):
            listing.append(f"  MIG {profile:<11} Device  {slot}: (UUID: MIG-cd{at}{slot}-77)")
    answers = {
        "-L": _printing(listing),
        "*compute_cap*": _printing(full) if int(driver.partition(".")[0]) >= 510 else "echo not a valid field; exit 2",
        "*driver_version*": _printing([driver] * len(cards)),
        "*": _printing(old),
    }
    script = "".join(f"{pattern}) {answer};;\n" for pattern, answer in answers.items())
    script = f'case "$1" in\n{script}esac' if cards else "echo 'NVIDIA-SMI has failed'; exit 9"
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
