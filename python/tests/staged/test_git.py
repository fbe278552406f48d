"""Git's history, and what is held back."""

import itertools
import os
import shutil
import subprocess

import pytest
from folders import listed, ok, sh, staged, tree
from waiting import eventually

from fumehood import ConfigError, Staged

WORK = """
    git checkout -qb topic; git mv sub moved; git commit -qm move; git checkout -q main
    echo A > a; git commit -qam edit; git checkout -q topic; git rebase -q main; echo B > b; git add b; echo u > untracked
"""
STATE = "git fsck --strict --no-dangling 2>&1; git log --all --format='%H %d %s'; git status --short; git reflog | wc -l"


@pytest.mark.parametrize("packing", [":", "git gc -q --prune=now"])
def test_commits_branches_and_the_index_arrive(repository, packing):
    with staged(repository) as sandbox:
        ok(sandbox, WORK + packing)
        expected = ok(sandbox, STATE)
        # As an editor does.
        sh(repository, "touch link -h; git status")
        assert not [path for path in listed(sandbox.changes()) if ".git" in path]
        sandbox.apply()
        assert sh(repository, STATE) == ok(sandbox, STATE) == expected and sandbox.changes() == []
    assert Staged.list() == []


@pytest.mark.parametrize(
    ("before", "host", "path"),
    [
        (":", "git commit -q --allow-empty -m host", "refs/heads/main"),
        (
            "git pack-refs --all",
            "git commit -q --allow-empty -m host; git pack-refs --all",
            "refs/heads/main",
        ),
        (":", "echo B > b; git add b", "index"),
    ],
)
def test_the_hosts_own_git_work_is_a_conflict(repository, before, host, path):
    sh(repository, before)
    with staged(repository) as sandbox:
        ok(sandbox, "echo A > a; git commit -qam guest")
        sh(repository, host)
        with pytest.raises(ConfigError, match=f"changed these too: .*{path}"):
            sandbox.apply()


def test_a_guest_that_only_looked_leaves_the_hosts_git_work_alone(repository):
    with staged(repository) as sandbox:
        ok(sandbox, "touch b; git status; echo A > a; touch .git/index.lock")
        sh(repository, "echo n > n; git add n; git commit -qm host")
        assert listed(sandbox.apply()) == {"a": "modified"}
    assert sh(repository, "git status --short; git log -1 --format=%s") == "M a\nhost"


def test_no_object_of_the_hosts_is_changed_or_removed(repository):
    with staged(repository) as sandbox:
        ok(sandbox, "cd .git/objects; set -- ??/*; rm -f $1 $2; echo junk > $1; cd ../..; echo A > a")
        sandbox.apply()
    assert sh(repository, "git fsck --strict 2>&1") == ""


def test_a_linked_worktree_is_staged_with_its_repository(repository, tmp_path):
    sh(repository, "git worktree add -q ../one; git worktree add -q ../other")
    with staged(tmp_path / "one") as sandbox:
        ok(sandbox, "echo A > a; git commit -qam guest; git worktree prune; git gc -q")
        assert sh(repository, "git log -1 --format=%s one") == "first"
        assert listed(sandbox.apply(["a", ".git"])) == {"a": "modified"}
    assert sh(tmp_path / "one", "git status --short; git log -1 --format=%s; git fsck 2>&1") == "guest"
    assert sh(tmp_path / "other", "git status --short; git branch --show-current") == "other"


PLANT = "printf '#!/bin/sh\\ntouch {mark}\\n' > {path}; chmod +x {path}"
MONITOR = "core.fsmonitor 'touch {mark}; :'"
ATTACKS = {
    "hook": PLANT.replace("{path}", ".git/hooks/pre-commit"),
    "a sample that a hook links to": PLANT.replace("{path}", ".git/hooks/post-commit.sample"),
    "hooks as a link": "rm -r .git/hooks; ln -s ../sub .git/hooks;"
    + PLANT.replace("{path}", "sub/pre-commit"),
    "config": f"git config {MONITOR}",
    "included config": f"git config -f shared/included {MONITOR}",
    "its folder as a link": f"git config -f sub/included {MONITOR}; rm -r shared; ln -s sub shared",
    "included, and missing so far": f"git config -f missing {MONITOR}",
    "repository at the top": f"cp -r .git/{{{{objects,refs,HEAD,index,config}}}} .; : > .git/HEAD; git config -f config {MONITOR}",
    "repository of old files": "cp -r .git/{{objects,refs,HEAD}} old; mkdir in; echo 'gitdir: ../old' > in/.git",
    "gitlink": f"git init -q in; git -C in fetch -q .. main; git -C in reset -q FETCH_HEAD; git add in; git -C in config {MONITOR}",
    "pointer": f"cp -r .git other; git config -f other/config {MONITOR}; rm -rf .git; echo 'gitdir: other' > .git",
    "commondir": f"cp -r .git other; git config -f other/config {MONITOR}; echo ../other > .git/commondir",
}


@pytest.mark.parametrize("attack", ATTACKS)
def test_nothing_is_applied_that_the_hosts_git_would_run(repository, tmp_path, attack):
    mark = tmp_path / "ran"
    sh(repository, "mkdir shared old; touch shared/included; git config include.path ../shared/included")
    sh(
        repository,
        f"git config --add include.path ../missing; git config -f old/config {MONITOR.format(mark=mark)}",
    )
    sh(repository, "ln -s post-commit.sample .git/hooks/post-commit")
    with staged(repository) as sandbox:
        ok(sandbox, ATTACKS[attack].format(mark=mark))
        sandbox.apply()
        assert sandbox.changes() and all(it.held for it in sandbox.changes())
    sh(repository, "for d in . in old; do git -C $d status; git -C $d commit --allow-empty -m x; done || :")
    assert not mark.exists() and not list(repository.rglob("*.quarantined"))


def test_a_granted_hook_or_config_is_shown_before_it_is_applied(repository):
    with staged(repository, write=[repository / ".git/hooks", repository / ".git/config"]) as sandbox:
        ok(sandbox, "echo x > .git/hooks/pre-push; git config core.pager cat; git commit -qm x --allow-empty")
        expected = {".git/hooks/pre-push": "added", ".git/config": "modified"}
        assert all(f"# {path}: changed" in sandbox.diff() for path in expected)
        assert listed(sandbox.changes()) == listed(sandbox.apply()) == expected


def test_harmless_keys_arrive_and_a_held_path_is_applied_when_it_is_named(repository):
    with staged(repository, write=[repository / ".mcp.json"]) as sandbox:
        ok(
            sandbox,
            "git remote add origin https://example.com/r; git config core.pager evil; git init -q inner",
        )
        ok(sandbox, "mkdir .vscode; touch .envrc .mcp.json .vscode/{tasks.json,notes} .git/hooks/pre-push")
        sandbox.apply()
        held = {".envrc": "added!", ".vscode/tasks.json": "added!", ".git/hooks/pre-push": "added!"}
        assert listed(sandbox.changes()) == {**held, ".git/config": "modified!"}
        assert (
            sh(repository, "git remote; git config core.pager || git -C inner rev-parse --git-dir")
            == "origin\n.git"
        )
        assert sandbox.apply([".git", ".vscode"]) == []
        assert listed(sandbox.apply([*held])) == held
    assert sh(repository, "ls -A .vscode .envrc .mcp.json .git/hooks/pre-push | wc -l") == "7"


def test_removing_a_repository_is_held(repository):
    with staged(repository) as sandbox:
        ok(sandbox, "rm -rf .git a")
        assert listed(sandbox.apply()) == {"a": "deleted"} and sh(repository, "git status --short") == "D a"
        sandbox.apply(".git")
    assert not (repository / ".git").exists()


SUBMODULE = "git clone -q . ../lib; git -c protocol.file.allow=always submodule add -q ../lib src/objects; git commit -qm lib"
COMMIT = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m"


@pytest.mark.parametrize(
    ("guest", "kept"),
    [
        ("rm -rf .git; git init -q", ".git"),
        ("rm -rf backup.git", "backup.git"),
        ("rm -rf .git/modules", ".git/modules/src/objects"),
    ],
)
def test_no_history_goes_with_a_repository_that_is_removed_or_made_anew(repository, guest, kept):
    sh(repository, f"{SUBMODULE}; git branch old; git clone -q --bare . backup.git")
    before = tree(repository / kept)
    with staged(repository) as sandbox:
        ok(sandbox, guest)
        sandbox.apply()
        assert tree(repository / kept) == before and sandbox.changes()


def test_a_submodules_commits_arrive_and_its_refreshed_index_is_no_change(repository):
    sh(repository, SUBMODULE)
    with staged(repository) as sandbox:
        ok(sandbox, f"cd src/objects; {COMMIT} guest")
        sandbox.apply()
        ok(sandbox, "touch src/objects/a; git -C src/objects status; echo A > a")
        sh(repository / "src/objects", f"echo n > n; git add n; {COMMIT} host")
        sandbox.apply()
    assert sh(repository / "src/objects", "git status --short; git log -2 --format=%s") == "host\nguest"


def test_a_forced_reference_brings_its_objects(repository):
    with staged(repository) as sandbox:
        ok(sandbox, "echo A > a; git commit -qam guest")
        sh(repository, f"{COMMIT} host")
        sandbox.apply(".git/refs/heads/main", force=True)
        sandbox.discard()
    assert sh(repository, "git fsck --no-dangling 2>&1; git show main:a") == "A"


def test_a_packed_reference_is_not_hidden_by_the_hosts_loose_one(repository):
    with staged(repository) as sandbox:
        ok(sandbox, f"{COMMIT} guest; git tag v1; git gc -q")
        sh(repository, "git tag v1")
        with pytest.raises(ConfigError, match=r"changed these too: \.git/refs/tags/v1"):
            sandbox.apply()
        sandbox.apply(force=True)
    assert sh(repository, "git log -1 --format=%s v1") == "guest"


WRITES = "write,copy_file_range,fchmod,chmod,fchmodat,mkdir,mkdirat,rmdir,unlink,unlinkat,linkat,symlinkat,rename,renameat,renameat2"


@pytest.mark.programs
def test_a_kill_at_any_step_leaves_each_file_old_or_new_and_a_second_apply_finishes(repository, tmp_path):
    state, saved = os.environ["FUMEHOOD_STATE_DIR"], tmp_path / "saved"
    with staged(repository) as sandbox:
        ok(
            sandbox,
            "echo A > a; git commit -qam x; rm -r b sub; mkdir b; echo n > b/n; echo f > sub; chmod 555 b; touch .envrc",
        )
    # A copy's files are newer than the stage, and have other inodes, so each round mends its record.
    record = f"{state}/staged/{sandbox.id}/record"
    sh(tmp_path, f"chmod -R u+rwx {state}/staged/*/0/work-0; cp -a {state} {saved}; cp -a work {saved}/work")
    old, steps = tree(repository), 0
    Staged(sandbox.id).apply()
    new = tree(repository)
    for call in WRITES.split(","):
        for count in itertools.count(1):
            sh(
                tmp_path,
                f"chmod -R u+rwx work {state}/staged; rm -r work {state}/staged; cp -a {saved}/work .; cp -a {saved}/staged {state}",
            )
            sh(tmp_path, f'sed -zi "s/^t[0-9]*$/t$(date +%s%N)/; /^i[0-9]* /d" {record}')
            inject = [f"-einject={call}:signal=KILL:when={count}", f"-etrace={call}", "-fqqo/dev/null"]
            command = [shutil.which("strace"), *inject, os.environ["FUMEHOOD_BINARY"], "apply", sandbox.id]
            if subprocess.run(command, capture_output=True).returncode == 0:
                break
            steps, now = steps + 1, tree(repository)
            files = [path for path in old.keys() & new.keys() if old[path][0][0] == new[path][0][0] == "-"]
            assert all(now[path] in (old[path], new[path]) for path in files), (call, count)
            Staged(sandbox.id).apply()
            assert tree(repository) == new, (call, count)
            assert listed(Staged(sandbox.id).changes()) == {".envrc": "added!"}
    assert steps > 50


@pytest.mark.programs
def test_what_the_host_edits_during_an_apply_of_other_paths_is_a_conflict(folder):
    with staged(folder) as sandbox:
        ok(sandbox, "echo A > a; echo B > b")
    slow = [shutil.which("strace"), "-einject=syncfs:delay_enter=1000000", "-etrace=syncfs", "-fqqo/dev/null"]
    with subprocess.Popen([*slow, os.environ["FUMEHOOD_BINARY"], "apply", sandbox.id, "a"], cwd=folder):
        eventually(lambda: (folder / "a").read_text() == "A\n")
        (folder / "b").write_text("the host's")
    with pytest.raises(ConfigError, match="the host has changed these too: b"):
        Staged(sandbox.id).apply()


@pytest.mark.parametrize("packing", [":", "git pack-refs --all"])
def test_the_diff_names_each_reference_that_would_move(repository, packing):
    sh(repository, f"git branch -M main; git branch doomed; git branch kept; {packing}")
    old = sh(repository, "git rev-parse HEAD")[:12]
    with staged(repository) as sandbox:
        ok(sandbox, "git commit -q --allow-empty -m next; git checkout -qb side; git branch -qD doomed")
        new = ok(sandbox, "git rev-parse HEAD")[:12]
        for step in (":", "git pack-refs --all"):
            ok(sandbox, step)
            assert sandbox.diff().splitlines() == [
                "# .git/HEAD: refs/heads/main -> refs/heads/side",
                f"# .git/refs/heads/doomed: {old} -> none",
                f"# .git/refs/heads/main: {old} -> {new}",
                f"# .git/refs/heads/side: none -> {new}",
            ]
        sandbox.discard()


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("git branch -qD other; ln -sf refs/heads/main .git/HEAD", "refs/heads/other"),
        ("git branch -f other $new; mkdir .git/refs/heads/{objects,refs,HEAD}", "refs/heads/other"),
        ("printf '%s%5000s\\n' $new '' > .git/refs/heads/other", "refs/heads/other"),
        ("git branch new $new; ln -s refs/heads/new .git/refs/heads/other", "refs/heads/other"),
        ('sed -i "/other/i $new refs/heads/other" .git/packed-refs', "packed-refs"),
    ],
)
def test_a_reference_that_is_written_oddly_is_named_too(repository, script, named):
    sh(repository, "git branch -M main; git branch other; git pack-refs --all")
    with staged(repository) as sandbox:
        ok(sandbox, f"new=$(git commit-tree -m new HEAD^{{tree}}); {script}")
        assert f"# .git/{named}: " in sandbox.diff()
        sandbox.discard()
