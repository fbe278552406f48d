"""An image registry on loopback. `guest` and `pause` are the one layer that `install` built, and nothing else is there."""

import hashlib
import http.server
import json
import platform
import threading
from pathlib import Path

OCI = "application/vnd.oci.image"


def serve(layer: Path) -> str:
    """Returns its address."""
    blobs: dict[str, bytes] = {}

    def store(kind: str, data: bytes) -> dict[str, object]:
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        blobs[digest] = data
        return {"mediaType": f"{OCI}.{kind}", "digest": digest, "size": len(data)}

    files = store("layer.v1.tar", layer.read_bytes())
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    for name, entrypoint in {"guest": ["false"], "pause": ["catatonit", "-P"]}.items():
        config = {
            "architecture": architecture,
            "os": "linux",
            "config": {"Entrypoint": entrypoint, "Env": ["PATH=/usr/local/bin:/usr/bin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [files["digest"]]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": store("config.v1+json", json.dumps(config).encode()),
            "layers": [files],
        }
        blobs[f"{name}:latest"] = blobs[
            str(store("manifest.v1+json", json.dumps(manifest).encode())["digest"])
        ]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            _, _, name, _, reference = [*self.path.split("/"), "", ""][:5]
            body = blobs.get(reference, blobs.get(f"{name}:{reference}")) if name else b"{}"
            self.send_response(404 if body is None else 200)
            body = body or b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
            self.send_header("Content-Type", f"{OCI}.manifest.v1+json")
            self.send_header("Docker-Content-Digest", f"sha256:{hashlib.sha256(body).hexdigest()}")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"
