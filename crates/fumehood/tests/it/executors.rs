//! The API under different executors, and what `Drop` does.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use executor_core::smol::SmolGlobal;
use executor_core::tokio::TokioGlobal;
use fumehood::{CustomPolicy, DomainRequest, Limit, Sandbox};

use crate::support::{Folder, SECOND, config, eventually, ok, py, start, value};

async fn exercise(sandbox: Sandbox) {
    sandbox.write_file("f", "42").await.unwrap();
    assert_eq!(
        [ok(&sandbox, "cat f").await, py(&sandbox, "print(42)").await, value(&sandbox, "42").await],
        ["42"; 3]
    );
    let slow = sandbox.command("sleep").arg("100").timeout(SECOND / 10).output().await.unwrap();
    assert_eq!(slow.limit, Some(Limit::Timeout));
}

#[tokio::test(flavor = "multi_thread")]
async fn under_tokio() {
    tokio::spawn(async { exercise(Sandbox::with_executor(TokioGlobal).await.unwrap()).await }).await.unwrap();
}

#[test]
fn under_smol() {
    smol::block_on(smol::spawn(async { exercise(Sandbox::with_executor(SmolGlobal).await.unwrap()).await }));
}

#[test]
fn under_a_plain_block_on() {
    futures_lite::future::block_on(async { exercise(Sandbox::new().await.unwrap()).await });
}

#[test]
fn callbacks_run_on_the_callers_executor() {
    let threads = Arc::new(Mutex::new(Vec::new()));
    let seen = threads.clone();
    let note_thread =
        move |_: &str, _: &str| seen.lock().unwrap().extend(std::thread::current().name().map(str::to_owned));
    futures_lite::future::block_on(async {
        let config = config().on_transcript(note_thread).build().unwrap();
        ok(&Sandbox::with_config_and_executor(config, SmolGlobal).await.unwrap(), "true").await;
    });
    assert_eq!(*threads.lock().unwrap(), ["smol-1"; 2]);
}

#[tokio::test]
async fn a_policy_that_blocks_takes_a_bounded_number_of_threads_and_holds_up_no_command() {
    let (asked, gate) = (Arc::new(AtomicUsize::new(0)), Arc::new(OnceLock::new()));
    let (count, opened) = (asked.clone(), gate.clone());
    let policy = CustomPolicy::new(move |_: DomainRequest| {
        count.fetch_add(1, Ordering::Relaxed);
        let opened = opened.clone();
        async move { *opened.wait() }
    });
    let sandbox = start(config()).await;
    sandbox.set_network_policy(policy).await.unwrap();
    let proxy = sandbox.proxy_url().replace("http://", "/dev/tcp/").replace(':', "/");
    let hang_up = r"printf 'GET http://a.invalid/ HTTP/1.1\r\nHost: a\r\n\r\n' >&3; sleep 0.01";
    ok(&sandbox, &format!("for _ in $(seq 200); do {{ {hang_up}; }} 3<>{proxy}; done")).await;
    eventually("the checks have begun", || asked.load(Ordering::Relaxed) >= 128);
    assert_eq!((&*ok(&sandbox, "echo answers").await, asked.load(Ordering::Relaxed)), ("answers", 128));
    gate.set(false).unwrap();
}

#[tokio::test]
async fn a_generated_workspace_has_four_words_and_goes_unless_it_is_kept() {
    let parent = Folder::new();
    let generated = || config().workspace_parent(parent.path());
    let (plain, mut by_call, by_setting) =
        (start(generated()).await, start(generated()).await, start(generated().keep_workspace(true)).await);
    assert_eq!(ok(&plain, "pwd").await, "/workspace");
    assert_eq!(plain.config().workspace_parent(), Some(parent.path()));
    let name = plain.working_dir().strip_prefix(parent.path()).unwrap().to_str().unwrap();
    assert_eq!(
        name.split('-')
            .filter(|word| word.len() > 2 && word.bytes().all(|byte| byte.is_ascii_lowercase()))
            .count(),
        4
    );
    by_call.keep_working_dir();

    let remains = [plain, by_call, by_setting].map(|sandbox| {
        let path = sandbox.working_dir().to_owned();
        drop(sandbox);
        path.exists()
    });
    assert_eq!(remains, [false, true, true]);
}

#[tokio::test]
async fn many_sandboxes_start_at_once() {
    let tasks: Vec<_> = (0..16)
        .map(|n| tokio::spawn(async move { ok(&start(config()).await, &format!("echo {n}")).await }))
        .collect();
    for (n, task) in tasks.into_iter().enumerate() {
        assert_eq!(task.await.unwrap(), n.to_string());
    }
}
