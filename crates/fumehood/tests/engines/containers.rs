//! What holds in a container and in a Pod, beyond the conformance suite.

use fumehood::{ByteSize, ErrorKind, Limit, Sandbox, SandboxConfigBuilder, State};

use crate::support::{SECOND, Sleeper, ok, py, refusal, sh, start, value};
use crate::{in_cluster, on_engine};

macro_rules! on_each {
    ($($test:ident)+) => {
        $(mod $test {
            #[tokio::test]
            async fn podman() {
                super::$test(|| super::on_engine("PODMAN")).await;
            }

            #[tokio::test]
            async fn dockerd() {
                super::$test(|| super::on_engine("DOCKERD")).await;
            }

            #[tokio::test]
            async fn kubernetes() {
                super::$test(super::in_cluster).await;
            }
        })+
    };
}

on_each! {
    the_guest_has_no_privileges
    limits_hold_and_the_sandbox_goes_on
    a_standby_takes_over
    another_client_attaches_and_lets_go
    a_guest_that_ends_the_agent_gets_an_error_and_no_hang
}

type Settings = fn() -> SandboxConfigBuilder;

async fn the_guest_has_no_privileges(settings: Settings) {
    let sandbox = start(settings()).await;
    let status =
        ok(&sandbox, "grep -E '^(Cap(Eff|Bnd)|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2 | xargs")
            .await;
    assert_eq!(status, "0000000000000000 0000000000000000 1 2");
    ok(&sandbox, "test $UID != 0 && ! test -e /run/secrets/kubernetes.io && grep -Eq '^[^ ]+ / [^ ]+ ro,' /proc/mounts && touch x ~/x /tmp/x").await;
    let enforced = ["isolation", "network", "syscalls", "memory", "max_processes"]
        .map(|name| sandbox.enforced().get(name));
    assert_eq!(enforced, ["container", "kernel", "kernel", "kernel", "kernel"]);
}

async fn limits_hold_and_the_sandbox_goes_on(settings: Settings) {
    let sandbox = start(settings().memory(ByteSize::mib(128)).max_processes(32).cpus(0.5)).await;
    assert_eq!(py(&sandbox, "print(len(b'x' * (32 << 20)) >> 20)").await, "32");
    assert_eq!(sandbox.run_python("b'x' * (256 << 20)").await.unwrap().limit, Some(Limit::Memory));

    let count = "import os, time\nmade = 0\ntry:\n    while made < 64:\n        os.fork() or (time.sleep(2), os._exit(0))\n        made += 1\nexcept OSError: pass\nfor _ in range(made): os.wait()\nprint(made)";
    assert_eq!(py(&sandbox, count).await, "31");
    let quota = "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us 2>/dev/null | cut -d' ' -f1";
    assert_eq!(ok(&sandbox, quota).await, "50000");
}

async fn a_standby_takes_over(settings: Settings) {
    let sandbox = start(settings()).await;
    value(&sandbox, "x = 6").await;
    for _twice in 0..2 {
        // The standby must have been forked by then, which on a busy gVisor takes seconds.
        let stuck = sandbox.cell("x = 0; sum(range(10**11))").timeout(8 * SECOND).run().await.unwrap();
        assert_eq!((stuck.limit, stuck.state), (Some(Limit::Timeout), Some(State::RolledBack)));
    }
    assert_eq!(value(&sandbox, "x * 7").await, "42");
    // A model does this to end a script of its own.
    sh(&sandbox, "pkill -9 python; pkill -f '^[^ ]*python'").await;
    assert_eq!(ok(&sandbox, "echo alive").await, "alive");
}

async fn another_client_attaches_and_lets_go(settings: Settings) {
    let (owner, sleeper) = (start(settings().env("GIVEN", "first")).await, Sleeper::new());
    ok(&owner, &format!("echo kept > file; {sleeper} &")).await;
    value(&owner, "x = 1").await;
    let other = start(settings().attach(owner.id())).await;
    assert_eq!((other.id(), other.enforced()), (owner.id(), owner.enforced()));
    assert_eq!(ok(&other, "cat file; echo $GIVEN").await, "kept\nfirst");
    assert_eq!(other.execute("x").await.unwrap().error.unwrap().name, "NameError");
    drop(other);
    assert!(sleeper.is_running() && value(&owner, "x").await == "1");

    // What the owner's proxy and limits allow is not the newcomer's to change.
    for stricter in [settings().allow_hosts([]), settings().memory(ByteSize::mib(64))] {
        assert_eq!(refusal(stricter.attach(owner.id())).await.kind(), ErrorKind::Unsupported);
    }
    start(settings().attach(owner.id())).await.destroy().await.unwrap();
    sleeper.ends();
    assert!(owner.command("sleep").arg("20").output().await.is_err());
}

async fn a_guest_that_ends_the_agent_gets_an_error_and_no_hang(settings: Settings) {
    let sandbox = start(settings()).await;
    assert_eq!(sandbox.shell("kill -9 $PPID").output().await.unwrap_err().kind(), ErrorKind::Provider);
    sandbox.destroy().await.unwrap();
}

#[tokio::test]
async fn gvisor_is_confirmed_from_inside() {
    let gvisor = |builder: SandboxConfigBuilder| builder.provider_option("runtime", "runsc");
    let plain = start(in_cluster().provider_option("runtime_class", "plain")).await;
    assert_eq!(plain.enforced().get("isolation"), "container");
    for builder in [gvisor(on_engine("GVISOR")), gvisor(on_engine("DOCKERD"))] {
        let sandbox: Sandbox = start(builder).await;
        assert_eq!(sandbox.enforced().get("isolation"), "gvisor");
        assert!(ok(&sandbox, "dmesg").await.contains("gVisor"));
    }
    for builder in
        [gvisor(on_engine("PODMAN")), in_cluster().provider_option("runtime_class", "gvisor-in-name-only")]
    {
        assert!(refusal(builder).await.cause().contains("does not run under gVisor"));
    }
}

#[tokio::test]
async fn a_standby_takes_over_under_gvisor() {
    a_standby_takes_over(|| on_engine("GVISOR").provider_option("runtime", "runsc")).await;
}
