"""Two hosts on this machine, as network namespaces, with a delay on the link between them. It needs root and `ip`.

Packets of 64 kB keep the relay's own work small, since it shares the cores with what is being measured.
"""

import fcntl
import os
import queue
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

# From linux/if_tun.h.
TUNSETIFF = 0x400454CA
TUN_WITHOUT_HEADER = 0x1001
MTU = 65_000


class Host(NamedTuple):
    name: str
    """Of its namespace, and of its interface."""
    address: str

    @property
    def prefix(self) -> list[str]:
        """Runs a command on this host."""
        return ["ip", "netns", "exec", self.name]


@contextmanager
def two_hosts(delay_seconds: float) -> Iterator[list[Host]]:
    """The delay is in each direction."""
    hosts = [Host(f"delay{os.getpid()}x{number}", f"10.99.0.{number}") for number in (1, 2)]
    ends = []
    with ExitStack() as stack:
        for name, address in hosts:
            ends.append(os.open("/dev/net/tun", os.O_RDWR))
            fcntl.ioctl(ends[-1], TUNSETIFF, struct.pack("16sH22x", name.encode(), TUN_WITHOUT_HEADER))
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
            _ip(f"link set {name} netns {name}")
            _ip(f"-n {name} address add {address}/24 dev {name}")
            _ip(f"-n {name} link set {name} mtu {MTU} up")
            _ip(f"-n {name} link set lo up")
        for source, target in (ends, ends[::-1]):
            packets: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
            threading.Thread(target=_receive, args=(source, packets, delay_seconds), daemon=True).start()
            threading.Thread(target=_deliver, args=(target, packets), daemon=True).start()
        yield hosts


def _ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


def _receive(end: int, packets: queue.SimpleQueue, delay_seconds: float) -> None:
    try:
        while packet := os.read(end, MTU):
            packets.put((time.monotonic() + delay_seconds, packet))
    except OSError:  # its namespace has been deleted
        return


def _deliver(end: int, packets: queue.SimpleQueue) -> None:
    while True:
        due, packet = packets.get()
        if (wait := due - time.monotonic()) > 0:
            time.sleep(wait)
        os.write(end, packet)
