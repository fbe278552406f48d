#!/usr/bin/python3
"""A CNI plugin, chained after `ptp`, that enforces a deny-all NetworkPolicy by a routing rule.

It stands in for Calico or Cilium. In the namespace `lax` it does nothing, as plugins without policies do.
"""

import json
import os
import subprocess
import sys

config = json.load(sys.stdin)
if os.environ["CNI_COMMAND"] == "VERSION":
    json.dump({"cniVersion": "1.0.0", "supportedVersions": ["1.0.0"]}, sys.stdout)
if os.environ["CNI_COMMAND"] == "ADD":
    pod = dict(pair.split("=") for pair in os.environ["CNI_ARGS"].split(";"))
    command = [*config["kubectl"], "get", "pods,networkpolicies", "-ojson", "-n", pod["K8S_POD_NAMESPACE"]]
    items = json.loads(subprocess.check_output(command))["items"]
    own = (it["metadata"].get("labels", {}) for it in items if it["metadata"]["name"] == pod["K8S_POD_NAME"])
    labels = next(own, {}).items()
    if pod["K8S_POD_NAMESPACE"] != "lax" and any(
        "Egress" in it["spec"]["policyTypes"]
        and it["spec"]["podSelector"].get("matchLabels", {}).items() <= labels
        for it in items
        if it["kind"] == "NetworkPolicy"
    ):
        device = config["prevResult"]["interfaces"][0]["name"]
        subprocess.run(["ip", "rule", "add", "iif", device, "prohibit"], check=True)
    json.dump(config["prevResult"], sys.stdout)
