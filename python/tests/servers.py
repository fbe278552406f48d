"""Servers of the tests' own. 127.0.0.2 stands for an outside host: unlike 127.0.0.1, clients use the proxy for it."""

import base64
import contextlib
import hashlib
import http.server
import ssl
import subprocess
import threading
import zipfile
from functools import partial


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        self.server.gate.wait(30)
        if self.path != "/echo":
            return super().do_GET()
        body = str(self.headers).encode()
        self.send_response(200)
        self.send_header("Echo", self.headers.get("Authorization", ""))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(http.server.ThreadingHTTPServer):
    def handle_error(self, *arguments):
        pass  # Some tests have a client refuse the certificate.

    def listen_with(self, certificates):
        if not certificates:
            return "http"
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificates / "server.pem", certificates / "server.key")
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        return "https"


@contextlib.contextmanager
def serve(folder, address="127.0.0.2", certificates=None):
    with Server((address, 0), partial(Handler, directory=folder)) as server:
        scheme = server.listen_with(certificates)
        server.requests, server.gate = [], threading.Event()
        server.gate.set()
        server.host = f"{address}:{server.server_port}"
        server.url = f"{scheme}://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.gate.set()
            server.shutdown()


def make_certificates(folder):
    script = """
        new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        $new -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
        $new -subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost,IP:127.0.0.1,IP:127.0.0.2,IP:127.0.0.3
    """
    subprocess.run(["bash", "-ec", script], cwd=folder, check=True, capture_output=True)


def publish(site, name, files_url=""):
    """Adds a package, whose module has its own name as `NAME`, to the index at /simple. Its command imports another."""
    wheel, info = f"{name}-1.0-py3-none-any.whl", f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": f"NAME = {name!r}\n",
        f"{name}_main.py": "import sys\ndef main(): print(__import__(sys.argv[1]).NAME)\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name}-import = {name}_main:main\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: test\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }

    def row(path, text):
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        return f"{path},sha256={digest},{len(text)}\n"

    files[f"{info}/RECORD"] = "".join(row(*item) for item in files.items()) + f"{info}/RECORD,,\n"
    with zipfile.ZipFile(site / wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    (site / "simple" / name).mkdir(parents=True)
    (site / "simple" / name / "index.html").write_text(
        f'<!DOCTYPE html><a href="{files_url}/{wheel}">{wheel}</a>'
    )
