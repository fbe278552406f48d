//! Keeps a Pod off the network, and makes sure of it: a cluster takes a NetworkPolicy whether or not its network
//! plugin heeds one.

use std::time::Duration;

use serde_json::{Value, json};

use super::super::remote::Remote;
use super::cluster::{Cluster, Kind};
use super::manifest::{self, PROBE_PORT};
use crate::{Error, Result};

/// A plugin may apply a policy a little after the Pod has started.
const ATTEMPTS: usize = 10;

fn refusal(cause: impl std::fmt::Display, remedy: &str) -> Error {
    let hint = format!(
        "{remedy}, or accept an open network with the provider option allow_unenforced_network = true"
    );
    Error::unsupported("keep the Pod off the network", cause, hint)
}

/// Policies add up, so one that may select our Pods and has any rule opens a way.
fn opens_a_way(policy: &Value) -> bool {
    let (ours, spec) = (manifest::labels("sandbox"), &policy["spec"]);
    let selector = &spec["podSelector"];
    let has_labels =
        selector["matchLabels"].as_object().into_iter().flatten().all(|(name, value)| ours[name] == *value);
    let meets = |condition: &Value| {
        let value = &ours[condition["key"].as_str().unwrap_or_default()];
        let is_listed = condition["values"].as_array().is_some_and(|values| values.contains(value));
        match condition["operator"].as_str() {
            Some("In") => is_listed,
            Some("NotIn") => !is_listed,
            Some("Exists") => !value.is_null(),
            Some("DoesNotExist") => value.is_null(),
            _ => true,
        }
    };
    let has_rules = |way| spec[way].as_array().is_some_and(|rules| !rules.is_empty());
    has_labels
        && selector["matchExpressions"].as_array().into_iter().flatten().all(meets)
        && (has_rules("egress") || has_rules("ingress"))
}

/// Sees that the namespace has our policy, and none that undoes it.
pub(super) async fn prepare(cluster: &Cluster) -> Result<()> {
    let (policies, ours) = (cluster.list(Kind::NetworkPolicies, "").await?, manifest::deny_all());
    if !policies.iter().any(|policy| policy["spec"] == ours["spec"]) {
        cluster.create(Kind::NetworkPolicies, &ours).await?;
    }
    policies.iter().find(|policy| opens_a_way(policy)).map_or(Ok(()), |policy| {
        let cause = format!("the NetworkPolicy {} lets its traffic through", policy["metadata"]["name"]);
        Err(refusal(cause, "use a namespace of its own"))
    })
}

/// No code of a guest's has run yet, so the agent's word can be taken. That `probe` is ready shows that it listens.
pub(super) async fn confirm(remote: &Remote, probe: &Value) -> Result<()> {
    let step = "try the Pod's network";
    let address =
        probe["status"]["podIP"].as_str().ok_or_else(|| Error::provider(step, "the probe has no address"))?;
    for _ in 0..ATTEMPTS {
        let reached = remote.ask::<bool>("reaches", json!({ "address": address, "port": PROBE_PORT })).await;
        if !reached.map_err(|error| Error::provider(step, error))? {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Err(refusal(
        "it reached another Pod of ours, so the cluster's network plugin ignores NetworkPolicy",
        "install a plugin that enforces it, such as Calico or Cilium",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_opens_a_way_if_it_selects_our_pods_and_has_a_rule() {
        let opens = |selector| opens_a_way(&json!({ "spec": { "podSelector": selector, "egress": [{}] } }));
        let condition = |operator, values| json!({ "matchExpressions": [{ "key": "app.kubernetes.io/component", "operator": operator, "values": values }] });
        assert!(
            opens(json!({})) && opens(json!({ "matchLabels": { "app.kubernetes.io/name": "fumehood" } }))
        );
        assert!(opens(condition("In", ["sandbox"])) && opens(condition("NotIn", ["server"])));
        assert!(
            !opens(json!({ "matchLabels": { "app": "shop" } })) && !opens(condition("NotIn", ["sandbox"]))
        );
        assert!(!opens_a_way(&manifest::deny_all()));
    }
}
