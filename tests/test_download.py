"""`download`, against a local server."""

import hashlib
import io
import os
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from yoloformer.formats import archives

PAYLOAD = os.urandom(400_000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        server.starts.append(start)
        body = server.body[start if server.ranges else 0 :]
        self.send_response(206 if server.ranges else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.cuts.pop(0)] if server.cuts else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.starts = []
        server.cuts = []
        server.ranges = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(server, cli, tmp_path, monkeypatch):
    def run(name, body):
        server.body = body
        mirror = f"http://127.0.0.1:{server.server_port}"
        archive = archives.Archive(f"{mirror}/{name}", "md5", hashlib.md5(body).hexdigest())
        monkeypatch.setitem(archives.ARCHIVES, "voc", [archive])
        return cli("download", "voc", "--out", tmp_path / "out", "--mirror", mirror)

    return run


def tarred(name="VOCdevkit/a.jpg"):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        link = tarfile.TarInfo("link")
        file = tarfile.TarInfo(name)
        link.type = tarfile.SYMTYPE
        link.linkname = ".."
        file.size = len(PAYLOAD)
        archive.addfile(link)
        archive.addfile(file, io.BytesIO(PAYLOAD))
    return stream.getvalue()


def zipped(name="VOCdevkit/a.jpg"):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(name, PAYLOAD)
    return stream.getvalue()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(("name", "pack"), [("a.tar", tarred), ("a.zip", zipped)])
def test_a_broken_transfer_resumes_and_a_finished_one_is_not_repeated(server, download, tmp_path, name, pack, ranges):
    server.cuts = [200_000]
    server.ranges = ranges
    assert download(name, pack()).code == 0
    assert (tmp_path / "out/VOCdevkit/a.jpg").read_bytes() == PAYLOAD and not (tmp_path / "out/link").exists()
    assert "already unpacked" in download(name, pack()).out
    assert server.starts[0] == 0 and len(server.starts) == 2 and server.starts[1] > 100_000


def test_a_later_command_resumes(server, download):
    server.cuts = [200_000, 0, 0]
    assert download("a.tar", tarred()).refused("Could not download", "resume")
    assert download("a.tar", tarred()).code == 0 and server.starts[-1] > 100_000


def test_a_wrong_checksum_unpacks_nothing(server, cli, tmp_path):
    server.body = tarred()
    assert cli("download", "voc", "--out", tmp_path, "--mirror", f"http://127.0.0.1:{server.server_port}").refused(
        "checksum"
    )
    assert not list(tmp_path.rglob("*.jpg")) and not list(tmp_path.rglob("*.tar"))


@pytest.mark.parametrize(("name", "pack"), [("a.tar", tarred), ("a.zip", zipped)])
@pytest.mark.parametrize("escape", ["x/../../escaped.jpg", "{}/escaped.jpg"])
def test_nothing_lands_outside(download, tmp_path, name, pack, escape):
    assert download(name, pack(escape.format(tmp_path))).refused("outside")
    assert not list(tmp_path.rglob("escaped.jpg"))
