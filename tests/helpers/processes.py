"""Two processes under torchrun, on the loopback interface."""

import os
import socket
import subprocess
import sys

from helpers.ports import reserved_port


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with reserved_port() as port:
        command = [sys.executable, *launcher, str(port), *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def store_per_process(folder):
    """A script that gives each process a store of its own, as on two machines."""
    (script := folder / "store_per_process.py").write_text(
        "import os\nos.environ['STRATA_STORE'] = os.path.dirname(__file__) + '/store' + os.environ['RANK']\n"
        "import strata.__main__\nstrata.__main__.main()\n"
    )
    return script


def stored(folder):
    return {path.name for path in folder.rglob("*.npz")}
