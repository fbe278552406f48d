//! What is particular to the `local` provider.

use fumehood::ForwardEnv;

use crate::support::{config, start, stdout};

async fn variables(forward: Option<ForwardEnv>) -> Vec<String> {
    let builder = config().provider("local").env("HOME", "explicit");
    let sandbox = start(forward.into_iter().fold(builder, |builder, which| builder.forward_env(which))).await;
    let output = sandbox.command("/usr/bin/env").arg("-0").output().await.unwrap();
    stdout(&output).split_terminator('\0').map(str::to_owned).collect()
}

#[tokio::test]
async fn forward_env_selects_variables_and_explicit_ones_win() {
    let own = |name: &str| std::env::var(name).ok().map(|value| format!("{name}={value}"));
    let (explicit, secret) = ("HOME=explicit".to_owned(), own("FUMEHOOD_TEST_PYTHON").unwrap());
    let usual = ["LANG", "LC_ALL", "PATH", "TERM", "TMPDIR"].into_iter().filter_map(own);

    assert_eq!(variables(None).await, [explicit.clone()].into_iter().chain(usual).collect::<Vec<_>>());
    assert_eq!(variables(Some(false.into())).await, [&*explicit]);
    assert_eq!(variables(Some(["FUMEHOOD_TEST_PYTHON", "HOME"].into())).await, [&*secret, &*explicit]);
    let all = variables(Some(true.into())).await;
    assert!(all.contains(&secret) && all.contains(&explicit));
}

#[tokio::test]
async fn it_says_that_it_is_no_boundary() {
    for provider in ["local", "process"] {
        let sandbox = start(config().provider(provider)).await;
        assert_eq!(sandbox.command("true").output().await.unwrap().metadata.isolation, "none");
        assert!(sandbox.enforced().shortfalls()[0].hint.contains("no security boundary"));
    }
}
