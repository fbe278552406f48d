//! Commits work, and a guest cannot leave the host's git something to run.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use crate::support::{Folder, config, ok, sh, start};

pub(super) const COMMIT: &str = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m";

pub(super) fn on_host(folder: &Path, script: &str) {
    let mut command = Command::new("bash");
    assert!(
        command
            .args(["-ec", script])
            .current_dir(folder)
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .status()
            .unwrap()
            .success()
    );
}

fn repository(host: &Folder) -> std::path::PathBuf {
    on_host(host.path(), &format!("git init -q main; cd main; {COMMIT} first"));
    host.join("main")
}

const ATTACKS: [&str; 6] = [
    "echo x > .git/hooks/pre-push",
    "echo '# x' >> .git/config",
    "git config core.pager cat",
    "mv .git/hooks .git/h",
    "mv .git/config .git/c",
    "mv .git g",
];

async fn commits_and_refuses_the_attacks(workspace: &Path) {
    let sandbox = start(config().workspace(workspace)).await;
    for attack in ATTACKS {
        assert!(!sh(&sandbox, attack).await.success(), "{attack}");
    }
    let script = format!(
        "echo x > f; git add f; {COMMIT} second; git checkout -qb topic; git gc -q; git log --format=%s"
    );
    assert_eq!(ok(&sandbox, &script).await, "second\nfirst");
}

#[tokio::test]
pub(super) async fn hooks_and_config_are_read_only_while_commits_work() {
    let host = Folder::new();
    commits_and_refuses_the_attacks(&repository(&host)).await;

    let own = start(config()).await;
    ok(&own, &format!("git init -q && {}", ATTACKS.join(" && "))).await;
}

#[tokio::test]
pub(super) async fn a_symlinked_git_folder_is_protected_at_its_real_place() {
    let host = Folder::new();
    let main = repository(&host);
    on_host(&main, "mv .git store; ln -s store .git");
    commits_and_refuses_the_attacks(&main).await;
}

#[tokio::test]
pub(super) async fn granting_the_hooks_by_name_lifts_their_protection() {
    let host = Folder::new();
    let main = repository(&host);
    let sandbox = start(config().workspace(&main).write(main.join(".git/hooks"))).await;
    ok(&sandbox, &format!("{} && ! {}", ATTACKS[0], ATTACKS[2])).await;
}

#[tokio::test]
pub(super) async fn a_linked_worktree_commits_and_forks() {
    let host = Folder::new();
    let (main, linked) = (repository(&host), host.join("linked"));
    on_host(&main, "git worktree add -q ../linked");
    let git = main.join(".git");

    let sandbox = start(config().workspace(&linked).forkable(true)).await;
    let fork = sandbox.fork().await.unwrap();
    ok(&fork, &format!("{COMMIT} forked && git config pull.rebase true")).await;
    assert_eq!(ok(&sandbox, "! git config pull.rebase && git log -1 --format=%s").await, "first");
    assert_eq!(ok(&sandbox, &format!("{COMMIT} second; git log -1 --format=%s")).await, "second");
    for file in
        [".git".into(), git.join("config"), git.join("hooks/new"), git.join("worktrees/linked/commondir")]
    {
        assert!(!sh(&sandbox, &format!("echo x > {file:?}")).await.success(), "{file:?}");
    }
}

#[tokio::test]
pub(super) async fn a_submodules_config_is_protected_too() {
    let host = Folder::new();
    let main = repository(&host);
    on_host(&main, "git init -q --bare .git/modules/libs/a");
    ok(&start(config().workspace(&main)).await, "rm .git/modules/libs/a/HEAD").await;
    let sandbox = start(config().workspace(&main)).await;
    ok(&sandbox, "cd .git/modules/libs; ! echo x >> a/config && ! mv a b && touch a/other").await;
}

#[tokio::test]
pub(super) async fn a_redirect_to_another_config_does_not_outlive_the_call() {
    let host = Folder::new();
    let main = repository(&host);
    let sandbox = start(config().workspace(&main)).await;
    let output = sh(&sandbox, "echo elsewhere > .git/commondir").await;
    assert!(!main.join(".git/commondir").exists() && output.warnings[0].contains("commondir.quarantined"));
}

#[tokio::test]
pub(super) async fn a_planted_link_gets_nothing_shown() {
    let host = Folder::new();
    let (main, secret) = (repository(&host), host.file("private/key", "secret"));
    std::fs::remove_dir_all(main.join(".git/hooks")).unwrap();
    symlink(host.join("private"), main.join(".git/hooks")).unwrap();
    let sandbox = start(config().workspace(&main)).await;
    ok(&sandbox, &format!("test -L .git/hooks && ! test -e .git/hooks/key && ! test -e {secret:?}")).await;
}
