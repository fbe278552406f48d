//! The providers that need an engine. `make test-engines` starts those, and without them every test here fails.
#![expect(clippy::unwrap_used, clippy::panic, reason = "in a test, a panic is the report")]

#[path = "../it/conformance/mod.rs"]
mod conformance;
mod containers;
#[expect(dead_code, reason = "the other binary uses the rest")]
#[path = "../it/origin.rs"]
mod origin;
#[expect(dead_code, reason = "the other binary uses the rest")]
#[path = "../it/support.rs"]
mod support;

use fumehood::{Provider, SandboxConfigBuilder};

use crate::support::{SECOND, config};

fn variable(name: &str) -> String {
    std::env::var(format!("FUMEHOOD_TEST_{name}"))
        .unwrap_or_else(|_| panic!("run this with `make test-engines`"))
}

fn on_engine(name: &str) -> SandboxConfigBuilder {
    config()
        .provider("docker")
        .provider_option("host", variable(name))
        .provider_option("image", variable("IMAGE"))
}

fn in_cluster() -> SandboxConfigBuilder {
    config().provider("kubernetes").provider_option("image", variable("IMAGE"))
}

/// This edition takes long to start.
fn on_graalpy(mode: &str) -> SandboxConfigBuilder {
    config().provider("graalpy").provider_option("mode", mode).timeout(240 * SECOND)
}

conformance::suite! {
    podman = on_engine("PODMAN");
    dockerd = on_engine("DOCKERD");
    gvisor = on_engine("GVISOR").provider_option("runtime", "runsc");
    kubernetes = in_cluster();
    e2b = config().provider("e2b");
    daytona = config().provider("daytona");
    graalpy = on_graalpy("subprocess");
    graalpy_in_native = on_graalpy("native");
}

#[test]
fn every_provider_runs_the_suite() {
    let names: Vec<_> = Provider::all().iter().map(Provider::name).collect();
    assert_eq!(names, ["native", "local", "process", "docker", "kubernetes", "e2b", "daytona", "graalpy"]);
}
