//! The promises hold, and the user's files stay, while the host moves and replaces what is guarded.

use super::git::{COMMIT, on_host};
use crate::support::{Folder, config, ok, sh, start};

fn prepared(script: &str) -> Folder {
    let host = Folder::new();
    on_host(host.path(), script);
    host
}

fn assert_nothing_is_quarantined(host: &Folder) {
    on_host(host.path(), "! find . -name '*.quarantined' | grep .");
}

#[tokio::test]
pub(super) async fn a_guarded_link_stays_guarded_when_the_host_replaces_it() {
    let changes = [
        "ln -sfn real .envrc",
        "ln -sfn two .envrc",
        "rm .envrc",
        "rm .envrc; echo host > .envrc",
        "rm real",
        "rm step",
        "ln -sfn two step",
    ];
    for first in ["ln -s step .envrc", "echo host > .envrc"] {
        for change in changes {
            let host = prepared(&format!("echo host > real; cp real two; ln -s real step; {first}"));
            let sandbox = start(config().workspace(host.path())).await;
            ok(&sandbox, "true").await;
            on_host(host.path(), change);
            sh(&sandbox, "echo guest >> .envrc; rm -f .envrc; echo guest > .envrc").await;
            drop(sandbox);
            let text = std::fs::read_to_string(host.join(".envrc")).unwrap_or_default();
            assert!(
                text == "host\n" || text.is_empty() && change.starts_with("rm"),
                "{first}; {change}: {text}"
            );
        }
    }
}

#[tokio::test]
pub(super) async fn a_read_grant_in_the_workspace_stays_read_only() {
    let host = prepared("mkdir -p a/data; touch a/lock");
    let sandbox =
        start(config().workspace(host.path()).read(host.join("a/data")).read(host.join("a/lock"))).await;
    for change in
        ["touch new; mv new a/lock", "rmdir a/data; mkdir a/data", "rm -r a", "mkdir -p a/data; touch a/lock"]
    {
        on_host(host.path(), change);
        for attack in ["echo x > a/lock", "touch a/data/x", "mv a b"] {
            assert!(!sh(&sandbox, attack).await.success(), "{change}: {attack}");
        }
    }
}

#[tokio::test]
async fn what_a_guest_puts_in_place_of_a_removed_grant_or_hidden_file_is_swept() {
    let host = prepared("mkdir a b c; touch a/.envrc b/.envrc");
    let config = config().workspace(host.path()).read(host.join("a/.envrc")).hide("b/.envrc").hide("c");
    let sandbox = start(config).await;
    on_host(host.path(), "rm -r a/.envrc b/.envrc c");
    ok(&sandbox, "mkdir -p new/deep; echo guest | tee {a,b,new/deep}/.envrc; mv new c").await;
    ok(&sandbox, "true").await;
    drop(sandbox);
    assert_eq!(["a", "b", "c/deep"].map(|it| host.read(&format!("{it}/.envrc.quarantined"))), ["guest\n"; 3]);
}

#[tokio::test]
pub(super) async fn a_sealed_file_that_is_moved_to_a_hidden_path_is_hidden() {
    let host = prepared("echo secret > .envrc");
    let sandbox = start(config().workspace(host.path()).hide(".env")).await;
    on_host(host.path(), "mv .envrc .env");
    assert_eq!(ok(&sandbox, "cat .env").await, "");
}

#[tokio::test]
pub(super) async fn the_hosts_files_are_guarded_where_it_moves_them() {
    let changes =
        [("mv app new; mv lib new/lib", "new", "new/lib"), ("mv app new; ln -s new app", "app", "lib")];
    for (change, app, lib) in changes {
        let host =
            prepared("mkdir app; echo host > app/.envrc; git init -q lib; git -C lib config core.pager cat");
        let sandbox = start(config().workspace(host.path())).await;
        ok(&sandbox, "true").await;
        on_host(host.path(), change);
        for attack in
            [format!("echo x > {app}/.envrc"), format!("touch {lib}/.git/hooks/x"), format!("mv {app} x")]
        {
            assert!(!sh(&sandbox, &attack).await.success(), "{change}: {attack}");
        }
        drop(sandbox);
        assert_nothing_is_quarantined(&host);
    }
}

#[tokio::test]
pub(super) async fn a_checkout_on_the_host_brings_guarded_files_and_takes_them_away() {
    let host = prepared(&format!(
        "git init -qb bare; {COMMIT} first; git checkout -qb full; mkdir -p a/b; echo host > a/b/real
        ln -s real a/b/.envrc; git add .; {COMMIT} second; git checkout -q bare"
    ));
    let sandbox = start(config().workspace(host.path())).await;
    ok(&sandbox, "true").await;
    // The first time, only its birth time says that a file in a new folder is not the guest's.
    on_host(host.path(), "sleep 0.05");
    for _ in 0..10 {
        on_host(host.path(), "git checkout -q full");
        assert_eq!(ok(&sandbox, "echo guest > a/b/.envrc; rm a/b/.envrc; cat a/b/.envrc").await, "host");
        on_host(host.path(), "git checkout -q bare");
        ok(&sandbox, "true").await;
    }
    drop(sandbox);
    assert_nothing_is_quarantined(&host);
}

#[tokio::test]
pub(super) async fn folders_that_come_and_go_while_guards_are_mounted_end_nothing() {
    let host = prepared("for n in $(seq 40); do mkdir -p t/$n; echo secret > t/$n/key.pem; done");
    let sandbox = start(config().workspace(host.path()).hide("*.pem")).await;
    for _ in 0..10 {
        on_host(host.path(), "rm -rf build; cp -r t build; rm -r build; cp -r t build");
        assert_eq!(ok(&sandbox, "cat build/*/key.pem").await, "");
    }
}

#[tokio::test]
async fn a_link_or_a_file_in_place_of_a_guarded_folder_stops_no_fork_or_discard() {
    for (change, script) in
        [("mv conf real; ln -s real conf", "cat conf/.env"), ("rm -r conf; touch conf", "cat conf")]
    {
        for is_staged in [false, true] {
            let host = prepared("mkdir conf; echo secret > conf/.env");
            let sandbox =
                start(config().workspace(host.path()).hide("conf/.env").staged(is_staged).forkable(true))
                    .await;
            ok(&sandbox, "touch new").await;
            on_host(host.path(), change);
            if is_staged {
                sandbox.discard().await.unwrap();
            }
            assert_eq!(
                [ok(&sandbox.fork().await.unwrap(), script).await, ok(&sandbox, script).await],
                [""; 2]
            );
        }
    }
}

#[tokio::test]
async fn a_folder_that_was_made_to_hide_a_file_in_is_no_change() {
    let host = Folder::new();
    let sandbox = start(config().workspace(host.path()).hide("conf/.env").staged(true)).await;
    ok(&sandbox, "ls conf; touch new").await;
    host.file("conf/.env", "secret");
    assert_eq!(ok(&sandbox, "cat conf/.env").await, "");
    on_host(host.path(), "rm -r conf");
    let applied = sandbox.apply().await.unwrap();
    assert_eq!(Vec::from_iter(applied.iter().map(|it| it.path.to_str().unwrap())), ["new"]);
}

#[tokio::test]
pub(super) async fn moving_the_workspace_ends_the_sandbox_and_it_is_swept_there() {
    let host = prepared("mkdir -p work/deep; touch work/.envrc");
    let sandbox = start(config().workspace(host.join("work"))).await;
    ok(&sandbox, "echo guest > deep/.envrc").await;
    on_host(host.path(), "mv work old; mkdir -p work/deep; echo host > work/deep/.envrc");
    let error = sandbox.shell("true").output().await.unwrap_err();
    assert!(error.to_string().contains("was moved to"), "{error}");
    drop(sandbox);
    on_host(host.path(), "ls old/.envrc old/deep/.envrc.quarantined work/deep/.envrc > /dev/null");
}

#[tokio::test]
async fn a_removed_grant_is_reported_and_what_takes_its_place_is_left_alone() {
    let host = prepared("mkdir out");
    let sandbox = start(config().write(host.join("out"))).await;
    on_host(host.path(), "rmdir out; mkdir -p out/deep; touch out/deep/.envrc");
    let warnings = sh(&sandbox, "true").await.warnings;
    assert!(warnings.iter().any(|it| it.contains("was removed on the host")), "{warnings:?}");
    drop(sandbox);
    assert_nothing_is_quarantined(&host);
}

#[tokio::test]
async fn every_grant_is_swept_where_the_host_has_moved_it() {
    let host = prepared("mkdir -p top/{a,b}/deep");
    let sandbox = start(config().workspace(host.join("top/a")).write(host.join("top/b"))).await;
    ok(&sandbox, "touch deep/.envrc ../b/deep/.envrc").await;
    on_host(host.path(), "mv top moved");
    drop(sandbox);
    on_host(host.path(), "ls moved/{a,b}/deep/.envrc.quarantined > /dev/null");
}

#[tokio::test]
async fn a_link_to_a_folder_on_the_way_is_guarded_too() {
    for change in ["rm current", "ln -sfn b current"] {
        let host = prepared("mkdir a b; echo host > a/x; cp a/x b; ln -s a current; ln -s current/x .envrc");
        let sandbox = start(config().workspace(host.path())).await;
        ok(&sandbox, "true").await;
        on_host(host.path(), change);
        sh(&sandbox, "mkdir current; echo guest > current/x").await;
        drop(sandbox);
        let expected = (change != "rm current").then_some("host\n");
        assert_eq!(std::fs::read_to_string(host.join(".envrc")).ok().as_deref(), expected);
    }
}

#[tokio::test]
async fn the_hosts_work_elsewhere_does_not_make_a_guests_file_its_own() {
    let host = prepared("git init -q; mkdir app; echo host > app/.envrc");
    let sandbox = start(config().workspace(host.path())).await;
    on_host(host.path(), "rm -r app");
    let plant = "git init -q deep/r; git -C deep/r config core.fsmonitor guest; mkdir gen; echo guest | tee {gen,deep}/.envrc";
    ok(&sandbox, &format!("{plant}; sleep 0.05")).await;
    on_host(host.path(), "sleep 0.05; git -C deep/r remote add origin /x; git add deep/.envrc; mv gen app");
    ok(&sandbox, "true").await;
    ok(&sandbox, "true").await;
    drop(sandbox);
    on_host(host.path(), "ls {app/.envrc,deep/.envrc,deep/r/.git/config}.quarantined > /dev/null");
}

#[tokio::test]
async fn what_the_host_puts_back_out_of_the_guests_reach_is_not_swept() {
    let fill = "for it in hidden read; do git init -q $it; git -C $it config core.pager cat; echo host > $it/.envrc; done";
    let host =
        prepared(&format!("{fill}; git init -q; touch script; ln -s ../../script .git/hooks/pre-commit"));
    let sandbox = start(config().workspace(host.path()).hide("hidden").read(host.join("read"))).await;
    on_host(host.path(), "rm -rf hidden read");
    ok(&sandbox, "true").await;
    on_host(host.path(), fill);
    ok(&sandbox, "sleep 30 > /dev/null 2>&1 &").await;
    on_host(host.path(), "rm .git/hooks/pre-commit; echo host > .git/hooks/pre-commit");
    ok(&sandbox, "true").await;
    drop(sandbox);
    assert_nothing_is_quarantined(&host);
}
