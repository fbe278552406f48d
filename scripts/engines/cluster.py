"""A Kubernetes cluster of one node, with deploy/kubernetes.yaml applied."""

import json
import subprocess
from pathlib import Path

from services import CHECKOUT, DATA, ENGINES, start, succeeds, wait_for, write

BIN = ENGINES / "kubernetes/bin"
ADDRESS = "10.87.0.1"
EXTRAS = """
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: plain}
handler: runc
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: gvisor-in-name-only}
handler: runc
---
apiVersion: v1
kind: Namespace
metadata: {name: lax}
"""


def kubeconfig(name: str, token: str) -> Path:
    cluster = {
        "server": f"https://{ADDRESS}:6443",
        "certificate-authority": str(DATA / "certs/apiserver.crt"),
    }
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": name, "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": name, "namespace": "fumehood"}}],
        "current-context": "test",
    }
    return write(f"{name}.kubeconfig", json.dumps(config))


def start_runtime(registry: str, kubectl: list[str]) -> None:
    plugins = [
        {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}},
        {"type": "policy", "kubectl": kubectl},
    ]
    write("cni/test.conflist", json.dumps({"cniVersion": "1.0.0", "name": "test", "plugins": plugins}))
    for plugin in Path("/usr/lib/cni").iterdir():
        (DATA / "cni" / plugin.name).symlink_to(plugin)
    (DATA / "cni/policy").symlink_to(Path(__file__).with_name("network_plugin.py"))
    config = f"""
        version = 2
        root = "{DATA}/containerd"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{registry}/pause:latest"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni = {{ bin_dir = "{DATA}/cni", conf_dir = "{DATA}/cni" }}
        containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
    """
    start("containerd", "containerd", "--config", write("containerd.toml", config))


def start_cluster(registry: str) -> dict[str, str]:
    admin, key = kubeconfig("admin", "admin"), DATA / "accounts.key"
    kubectl = [str(BIN / "kubectl"), f"--kubeconfig={admin}", f"--cache-dir={DATA}/cache"]
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    start_runtime(registry, kubectl)
    start("etcd", BIN / "etcd", f"--data-dir={DATA}/etcd", "--unsafe-no-fsync")
    start(
        "apiserver",
        BIN / "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--cert-dir={DATA}/certs",
        f"--advertise-address={ADDRESS}",
        "--authorization-mode=RBAC",
        f"--token-auth-file={write('tokens', 'admin,admin,admin,system:masters')}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=https://example.com",
        "--service-cluster-ip-range=10.89.0.0/24",
        "--kubelet-preferred-address-types=InternalIP",
    )
    wait_for("apiserver", lambda: succeeds(*kubectl, "get", "--raw=/readyz"))
    alone = [f"--kubeconfig={admin}", "--leader-elect=false", "--secure-port=0"]
    start("scheduler", BIN / "kube-scheduler", *alone)
    controllers = "--controllers=serviceaccount,garbagecollector,nodelifecycle,namespace"
    start("controllers", BIN / "kube-controller-manager", *alone, controllers)
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "protectKernelDefaults": True,
        "makeIPTablesUtilChains": False,
        "failSwapOn": False,
        "oomScoreAdj": int(Path("/proc/self/oom_score_adj").read_text()),
        "maxOpenFiles": 4096,
        "evictionHard": {"nodefs.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
        "volumePluginDir": f"{DATA}/volume-plugins",
    }
    config = write("kubelet.json", json.dumps(kubelet))
    start("kubelet", BIN / "kubelet", f"--kubeconfig={admin}", f"--config={config}", f"--node-ip={ADDRESS}")
    for manifest in (CHECKOUT / "deploy/kubernetes.yaml", write("extras.yaml", EXTRAS)):
        subprocess.run(
            [*kubectl, "apply", "--warnings-as-errors", "-f", manifest], check=True, stdout=subprocess.DEVNULL
        )
    wait_for("kubelet", lambda: succeeds(*kubectl, "wait", "--for=condition=Ready", "node/node"))
    wait_for("controllers", lambda: succeeds(*kubectl, "get", "serviceaccount/default", "-n", "fumehood"))
    # The tests have the rights that the manifest gives the server, and no more.
    token = subprocess.check_output(
        [*kubectl, "create", "token", "fumehood", "--duration=6h"], text=True
    ).strip()
    return {
        "KUBECONFIG": str(kubeconfig("fumehood", token)),
        "FUMEHOOD_TEST_ADMIN": str(admin),
        "FUMEHOOD_TEST_KUBECTL": json.dumps(kubectl),
    }
