//! The promises of the `native` provider. Each denial has a control, in which the same action succeeds.

mod abuse;
mod files;
mod git;
mod guards;
mod host_changes;
mod image;
mod integrity;
mod isolation;
mod landlock;
mod limits;
mod nested;
mod programs;
mod syscalls;

use crate::support::{config, start};

/// CI says what its machine has, so that a weaker one fails and no test quietly checks less.
#[tokio::test]
async fn the_machine_has_the_features_that_were_declared() {
    let sandbox = start(config()).await;
    let declared = std::env::var("FUMEHOOD_TEST_EXPECT").unwrap_or_default();
    let always = "isolation=namespaces filesystem=kernel network=kernel syscalls=kernel max_processes=kernel";
    for (name, how) in
        always.split(' ').chain(declared.split_whitespace()).filter_map(|pair| pair.split_once('='))
    {
        assert_eq!(sandbox.enforced().get(name), how, "{name}");
    }
    assert!(!declared.is_empty() || std::env::var_os("CI").is_none(), "CI must set FUMEHOOD_TEST_EXPECT");
    let is_polled = sandbox.enforced().get("memory") == "polled";
    assert_eq!(sandbox.enforced().shortfalls().iter().any(|shortfall| shortfall.name == "memory"), is_polled);
}
