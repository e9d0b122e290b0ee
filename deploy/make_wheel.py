"""Packs a built binary as a wheel that installs the command `rankrun` and nothing else.

make_wheel.py BINARY VERSION PLATFORM FOLDER
"""

import base64
import hashlib
import sys
import zipfile
from pathlib import Path

TOP = Path(__file__).resolve().parents[1]


def make_wheel(binary: str, version: str, platform: str, folder: str) -> None:
    tag, info = f"py3-none-{platform}", f"rankrun-{version}.dist-info"
    licences = sorted(TOP.glob("LICENSE-*"))
    metadata = [
        "Metadata-Version: 2.4",
        "Name: rankrun",
        f"Version: {version}",
        "Summary: An MPI process manager: a faster mpiexec that says why a job died or hangs",
        "License-Expression: MIT OR Apache-2.0",
        *(f"License-File: {licence.name}" for licence in licences),
        "Description-Content-Type: text/markdown",
        "",
        (TOP / "README.md").read_text(encoding="utf-8"),
    ]
    files = {
        f"rankrun-{version}.data/scripts/rankrun": Path(binary).read_bytes(),
        **{f"{info}/licenses/{licence.name}": licence.read_bytes() for licence in licences},
        f"{info}/METADATA": "\n".join(metadata).encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: rankrun\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
    }
    record = "".join(f"{name},sha256={digest(data)},{len(data)}\n" for name, data in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    with zipfile.ZipFile(Path(folder) / f"rankrun-{version}-{tag}.whl", "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if "/scripts/" in name else 0o100644) << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)


def digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


if __name__ == "__main__":
    make_wheel(*sys.argv[1:])
