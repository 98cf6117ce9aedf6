"""A Ray that a command starts for itself is closed to the network."""

import json
import subprocess
import sys

from files import TINY

# Ray is imported first, as a user's script may do; and a second loopback address stands for the machine's own.
TRAIN_AND_WATCH = """
import json, sys, threading
from contextlib import suppress
import psutil, ray._private.services
ray._private.services.node_ip_address_from_perspective = lambda *_: "127.0.0.2"
from yoloformer.__main__ import main

addresses, ended = set(), threading.Event()
def watch():
    while not ended.wait(0.5):
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                listening = [c for c in process.net_connections() if c.status == "LISTEN"]
                addresses.update((process.name(), c.laddr.ip) for c in listening)
watcher = threading.Thread(target=watch)
watcher.start()
code = main(sys.argv[1:])
ended.set()
watcher.join()
print(json.dumps(sorted(addresses)))
sys.exit(code)
"""


def test_ray_and_its_workers_listen_on_loopback_only(shapes, tmp_path):
    arguments = ("train", shapes.location, "--out", tmp_path, *TINY, "--epochs", 1, "--workers", 2)
    process = subprocess.run(
        [sys.executable, "-c", TRAIN_AND_WATCH, *map(str, arguments)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    listeners = json.loads(process.stdout.splitlines()[-1])
    assert any("RayTrainWorker" in name for name, _ in listeners)
    assert [(name, ip) for name, ip in listeners if ip.removeprefix("::ffff:") != "127.0.0.1"] == []
