//! Guards hold while the host changes the files beneath them.

use std::fs;

use crate::support::{Folder, config, ok, sh, start};

fn save_by_renaming(host: &Folder, name: &str, text: &str) {
    fs::rename(host.file("draft", text), host.join(name)).unwrap();
}

#[tokio::test]
pub(super) async fn a_hidden_file_stays_hidden_when_the_host_saves_it() {
    let host = Folder::new();
    host.file(".env", "secret");
    let sandbox = start(config().workspace(host.path()).hide(".env").hide("later")).await;
    for _ in 0..20 {
        [".env", "later"].iter().for_each(|name| save_by_renaming(&host, name, "secret"));
        assert_eq!(ok(&sandbox, "cat .env later").await, "");
        save_by_renaming(&host, ".env", "secret");
        assert_eq!(sandbox.read_file(".env").await.unwrap(), b"");
    }
}

#[tokio::test]
async fn a_fork_hides_what_the_host_saves_in_a_read_grant() {
    let host = Folder::new();
    ["old.pem", "work/own.pem", "work/gone.pem"].iter().for_each(|name| drop(host.file(name, "secret")));
    let (top, workspace) = (host.path().display(), host.join("work"));
    let builder = config().workspace(&workspace).read(host.path()).hide(format!("{top}/**/*.pem"));
    let parent = start(builder.forkable(true)).await;
    host.file("before.pem", "secret");
    let fork = parent.fork().await.unwrap();
    fs::remove_file(workspace.join("gone.pem")).unwrap();
    let names = ["old.pem", "before.pem", "after.pem", "work/own.pem", "work/not-copied.pem", "shown"];
    assert_eq!(ok(&fork, &format!("cat {top}/before.pem")).await, "");
    names.iter().for_each(|name| save_by_renaming(&host, name, "secret"));
    assert_eq!(ok(&fork, &format!("grep -rl secret {top}")).await, format!("{top}/shown"));
    assert_eq!(ok(&fork, "ls").await, "gone.pem\nown.pem");
}

#[tokio::test]
pub(super) async fn it_is_hidden_again_with_no_call_in_between() {
    let host = Folder::new();
    host.file(".env", "secret");
    let sandbox = start(config().workspace(host.path()).hide(".env")).await;
    let script = "echo; until [ -e saved ]; do sleep 0.01; done; while [ -s .env ]; do sleep 0.01; done";
    let mut child = sandbox.shell(script).timeout(sandbox.config().timeout()).spawn().await.unwrap();
    child.next_output().await;
    save_by_renaming(&host, ".env", "secret");
    host.file("saved", "");
    assert!(child.wait().await.unwrap().success());
}

#[tokio::test]
pub(super) async fn hide_takes_patterns() {
    let host = Folder::new();
    ["a.pem", "deep/er/b.pem", "shown.txt"].iter().for_each(|name| drop(host.file(name, "secret")));
    let sandbox = start(config().workspace(host.path()).hide("*.pem")).await;
    host.file("new/folder/c.pem", "secret");
    assert_eq!(ok(&sandbox, "grep -rl secret .").await, "./shown.txt");
    assert!(sh(&sandbox, "echo own > own.pem").await.warnings[0].contains("own.pem is new and matches"));
}

#[tokio::test]
pub(super) async fn a_sealed_file_stays_sealed_when_the_host_saves_it() {
    let host = Folder::new();
    host.file(".envrc", "first");
    let sandbox = start(config().workspace(host.path())).await;
    save_by_renaming(&host, ".envrc", "second");
    assert!(!sh(&sandbox, "echo guest > .envrc").await.success());
    sandbox.destroy().await.unwrap();
    assert_eq!((host.read(".envrc").as_str(), sandbox.warnings()), ("second", &[][..]));
}

#[tokio::test]
pub(super) async fn a_file_call_names_the_grant_and_writes_nothing_that_would_vanish() {
    let host = Folder::new();
    host.file("project/.envrc", "");
    let sandbox = start(config().workspace(host.join("project"))).await;
    let sealed = sandbox.write_file(".envrc", "x").await.unwrap_err();
    assert!(sealed.hint().unwrap().contains("--write"), "{sealed}");
    for error in [sandbox.write_file("../x", "x").await, sandbox.create_dir("../../y").await] {
        assert!(error.unwrap_err().hint().unwrap().contains("would last"));
    }
    ok(&sandbox, "touch /tmp/own && ! touch ../x").await;
}

#[tokio::test]
pub(super) async fn pins_hold_when_the_host_removes_another_pinned_folder() {
    let host = Folder::new();
    for folder in ["a/deep", "m/deep", "z/deep"] {
        host.file(&format!("{folder}/.envrc"), "true");
    }
    let sandbox = start(config().workspace(host.path())).await;
    fs::remove_dir_all(host.join("m")).unwrap();
    for folder in ["a", "a/deep", "z", "z/deep"] {
        assert!(!sh(&sandbox, &format!("mv {folder} moved")).await.success(), "{folder}");
    }
    ok(&sandbox, "mkdir m && mv m moved").await;
}

#[tokio::test]
async fn each_new_guard_takes_as_many_mounts_as_the_first() {
    let host = Folder::new();
    let sandbox = start(config().workspace(host.path()).hide("*.pem")).await;
    let mut counts = Vec::new();
    for folder in 0..20 {
        host.file(&format!("{folder}/key.pem"), "secret");
        let script = format!("test ! -s {folder}/key.pem && wc -l < /proc/self/mountinfo");
        counts.push(ok(&sandbox, &script).await.parse::<usize>().unwrap());
    }
    assert!(counts.windows(2).all(|pair| pair[1] - pair[0] == counts[1] - counts[0]), "{counts:?}");
}
