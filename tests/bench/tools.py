"""The programs, libraries and hosts that the rows use."""

from __future__ import annotations

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from measure import Command, Unavailable

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rankrun-tests"
HYDRAS = {"Hydra 4.0.2": Path("/usr/bin/mpiexec.hydra"), "Hydra 5.0.2": CACHE / "mpich-5.0.2/bin/mpiexec.hydra"}


@dataclass
class Tools:
    binary: Path

    def rankrun(self, *args: str, prints: str = "", stdin: str = "") -> Command:
        return Command("rankrun", [str(self.binary), *args], prints=prints, stdin=stdin)

    def hydras(self, *args: str) -> list[Command]:
        # Hydra ignores PATH in favour of /usr/bin/ssh, which would not find a loopback cluster's configuration.
        ssh = ["-launcher", "ssh", "-launcher-exec", need("ssh")] if "-hosts" in args else []
        found = [Command(name, [str(path), *ssh, *args]) for name, path in HYDRAS.items() if path.exists()]
        if not found:
            raise Unavailable("no Hydra is installed; run tests/setup")
        return found

    def hosts(self, count: int) -> list[str]:
        hosts = [host for host in os.environ["CLUSTER_HOSTS"].split(",") if host]
        if len(hosts) < count:
            raise Unavailable("sshd is missing; run tests/setup")
        return hosts[:count]

    def build(self, name: str, compiler: str = "cc", level: str = "-O2") -> str:
        program = Path(os.environ["CLUSTER"]) / f"{name}-{abs(hash(compiler))}"
        command = [need(compiler), "-g", level, "-o", str(program), str(ROOT / f"tests/programs/{name}.c")]
        if CACHE in Path(compiler).parents:
            # conda-forge's MPICH 5 leaves that to an activated environment.
            command.append(f"-Wl,-rpath,{Path(compiler).parents[1]}/lib")
        if not program.exists():
            wrappers = {"MPICH_CC": "cc", "OMPI_CC": "cc", "I_MPI_ROOT": str(CACHE / "intel")}
            subprocess.run(command, check=True, env={**os.environ, **wrappers})
        return str(program)

    def floor(self, name: str, *args: str) -> Command:
        return Command("floor", [self.build(name), *args])


def need(program: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise Unavailable(f"{program} is missing; run tests/setup")
    return path


def conda(prefix: str, program: str) -> str:
    return need(str(CACHE / prefix / "bin" / program))
