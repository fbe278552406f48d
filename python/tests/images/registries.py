"""Debian's registry on loopback, and a stand-in for the ways in which one can misbehave."""

import base64
import contextlib
import http.server
import json
import socket
import subprocess
import threading

from servers import Server
from shell import IMAGES
from waiting import eventually


@contextlib.contextmanager
def real(folder, **settings):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    http = {"addr": host, **settings.pop("http", {})}
    config = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": http,
    }
    (folder / "config.json").write_text(json.dumps({**config, **settings}))
    command = [IMAGES / "registry/usr/bin/docker-registry", "serve", folder / "config.json"]

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", int(host.partition(":")[2]))) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(listens)
            yield host
        finally:
            server.kill()


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves a layout under any name, to whoever has a token. `faults` happen one at a time, to requests for layers."""

    def do_GET(self):
        server, given = self.server, self.headers.get("Authorization", "")
        server.requests.append((self.path, self.headers))
        if self.path.startswith("/token"):
            is_known = server.login in (None, base64.b64decode(given.removeprefix("Basic ")).decode())
            return self.answer(200 if is_known else 401, b'{"token": "granted"}')
        if given != "Bearer granted" and not self.path.startswith("/storage"):
            return self.answer(
                401,
                b"",
                {"WWW-Authenticate": f'Bearer realm="{server.scheme}://{server.host}/token",service="s"'},
            )
        name = self.path.rpartition("/")[2]
        if "/blobs/" in self.path and server.storage:
            return self.answer(307, b"", {"Location": f"http://{server.storage.host}/storage/{name}"})
        data = server.layout.path({"digest": name} if ":" in name else server.layout.top).read_bytes()
        is_layer = any(layer["digest"] == name for layer in server.layout.layers)
        fault = server.faults.pop(0) if is_layer and server.faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if is_layer:
            server.gate.wait(30)
        if isinstance(fault, int):
            return self.answer(fault, b"")
        return self.answer(206 if start else 200, data[start:], cut=fault == "cut")

    def answer(self, status, body, headers=None, *, cut=False):
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def stand_in(layout, certificates=None):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.scheme = server.listen_with(certificates)
        server.layout, server.host = layout, f"127.0.0.1:{server.server_port}"
        server.requests, server.faults, server.login, server.storage = [], [], None, None
        server.gate = threading.Event()
        server.gate.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.gate.set()
            server.shutdown()
