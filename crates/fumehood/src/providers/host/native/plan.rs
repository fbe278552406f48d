//! Turns a survey into a plan, without any I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use fumehood_jail::Plan;
use fumehood_jail::plan::{Access, Entry, GUEST_ID, Node, Staged};

use super::layer;
use super::survey::{Survey, Workspace};
use crate::backend::{GENERATED_WORKSPACE, HOSTNAME, HOSTS, OWN, OWN_TEMP, PROXY_PORT, SSH_CONFIG};

const GIT_CONFIG: &str = "/etc/gitconfig";

/// Ordered by path, which puts every folder before what lies in it.
type Nodes = BTreeMap<PathBuf, Node>;

/// Where the guest's git finds the user's name. An image has a system config of its own.
pub(super) fn git_config(survey: &Survey) -> PathBuf {
    if survey.root.is_image() { Path::new(OWN).join("gitconfig") } else { GIT_CONFIG.into() }
}

/// `generated` is where a generated workspace, or a staged one's layers, lie on the host. An image's layers are left for the caller to add.
pub(super) fn plan(survey: &Survey, generated: &Path) -> Plan {
    let mut nodes = own(survey);
    nodes.extend(if survey.root.is_image() { on_image(survey) } else { skeleton(survey) });
    nodes.extend(survey.system.iter().map(|entry| (entry.path.clone(), entry.node.clone())));
    // A grant shows the host's files, in place of whatever we would have put there.
    nodes.retain(|path, _| !survey.grants.iter().any(|(grant, _)| path.starts_with(&grant.real)));

    // Nothing can be put beneath a link.
    nodes.retain(|path, node| {
        !matches!(node, Node::Link(_)) || !path.starts_with("/run") || !survey.has_path_beneath(path)
    });

    let host = |source: &Path, access| Node::Host { source: source.to_owned(), access };
    let interpreters = survey.footprints().flat_map(|footprint| &footprint.paths);
    for path in interpreters.filter(|path| survey.granted_access(path).is_none()) {
        nodes.insert(path.clone(), host(path, Access::Read));
    }
    nodes
        .extend(survey.grants.iter().map(|(grant, access)| (grant.real.clone(), host(&grant.real, *access))));
    for (number, folder) in survey.staged.iter().enumerate() {
        let (lower, layer) = (folder.clone(), generated.join(number.to_string()));
        let copy = folder.file_name().filter(|_| survey.stages_copies).map(|name| layer.join(name).into());
        nodes.insert(folder.clone(), Node::Staged(Staged { lower, layer, copy, seed: None, generation: 0 }));
    }
    for link in survey.links().filter(|link| survey.host_access(&link.path).is_none()) {
        // The sandbox's own entries at or beneath that path win over the link.
        if !nodes.keys().any(|path| path.starts_with(&link.path)) {
            nodes.insert(link.path.clone(), Node::Link(link.real.clone()));
        }
    }
    nodes.extend(match survey.workspace {
        Workspace::Named(_) | Workspace::Home | Workspace::InImage => None,
        Workspace::Generated => Some((GENERATED_WORKSPACE.into(), host(generated, Access::Write))),
        Workspace::InMemory => Some((GENERATED_WORKSPACE.into(), Node::Scratch { mode: 0o755 })),
    });

    // `/proc/keys` names the keys that the caller's user holds.
    let keys = Entry { path: "/proc/keys".into(), node: Node::Hide };
    // The sysctls of the sandbox's own namespaces belong to its root.
    let sysctls = survey.root.is_image().then(|| Entry { path: "/proc/sys".into(), node: Node::Seal });
    let (around, (pins, covers)): (_, (Nodes, Nodes)) = (
        around_workspace(survey, &nodes),
        guards(survey).into_iter().partition(|(_, node)| *node == Node::Pin),
    );
    // A pin copies the mounts beneath it, so the pins come first.
    let root = nodes
        .into_iter()
        .chain(pins)
        .chain(covers)
        .chain(around)
        .map(|(path, node)| Entry { path, node })
        .chain([keys])
        .chain(sysctls);
    Plan {
        hostname: HOSTNAME.to_owned(),
        image: None,
        root: root.collect(),
        limits: survey.limits.clone(),
        forkable: survey.forkable,
        guards_config: survey.guards_config,
    }
}

/// Makes read-only the folders between a scratch folder and a named workspace. They look like the host's, but files put
/// there would be lost.
fn around_workspace(survey: &Survey, nodes: &Nodes) -> Option<(PathBuf, Node)> {
    let Workspace::Named(workspace) = &survey.workspace else { return None };
    let between = workspace.ancestors().skip(1).take_while(|above| !nodes.contains_key(*above)).last()?;
    matches!(nodes.get(between.parent()?)?, Node::Scratch { .. })
        .then(|| (between.to_owned(), Node::SealAround))
}

/// What every sandbox has of its own.
fn own(survey: &Survey) -> Nodes {
    let link = |target: &str| Node::Link(target.into());
    let fixed = [
        ("/proc", Node::Proc),
        // An image's other users need the certificates in it.
        (OWN_TEMP, Node::Scratch { mode: if survey.root.is_image() { 0o755 } else { 0o700 } }),
        ("/dev/shm", Node::Scratch { mode: 0o1777 }),
        ("/dev/pts", Node::Terminals),
        ("/dev/ptmx", link("pts/ptmx")),
        ("/dev/fd", link("/proc/self/fd")),
        ("/dev/stdin", link("/proc/self/fd/0")),
        ("/dev/stdout", link("/proc/self/fd/1")),
        ("/dev/stderr", link("/proc/self/fd/2")),
    ];
    fixed
        .into_iter()
        .map(|(path, node)| (path.into(), node))
        .chain(own_programs(survey, Path::new(OWN)))
        .collect()
}

fn on_image(survey: &Survey) -> Nodes {
    let identity =
        survey.identity.iter().map(|text| Node::File(format!("{text}[include]\n\tpath = {GIT_CONFIG}\n")));
    let caches = survey.root.rootfs().into_iter().flat_map(|rootfs| rootfs.caches.clone());
    let caches = caches.map(|(source, path)| (path, Node::Host { source, access: Access::Write }));
    identity.map(|node| (git_config(survey), node)).chain(caches).collect()
}

/// What stands in for an image.
fn skeleton(survey: &Survey) -> Nodes {
    let home = survey.home();
    let (file, link) = (Node::File, |target: &str| Node::Link(target.into()));
    let user = format!("user:x:{GUEST_ID}:{GUEST_ID}:user:{}:{}\n", home.display(), survey.shell.display());
    let fixed = [
        ("/tmp", Node::Scratch { mode: 0o1777 }),
        // A link saves a mount, but nothing can be put beneath one.
        (
            "/var/tmp",
            if survey.has_path_beneath(Path::new("/var/tmp")) {
                Node::Scratch { mode: 0o1777 }
            } else {
                link("/tmp")
            },
        ),
        // Servers put their sockets and process ids there. Debian's PostgreSQL does not make its folder.
        ("/run", Node::Scratch { mode: 0o755 }),
        ("/run/lock", link("/tmp")),
        ("/run/postgresql", link("/run")),
        ("/var/run", link("/run")),
        ("/etc/ssh/ssh_config", file(SSH_CONFIG.into())),
        ("/etc/mtab", link("/proc/self/mounts")),
        // Files of every other owner appear as nobody's.
        (
            "/etc/passwd",
            file(format!(
                "root:x:0:0:root:/root:/bin/false\n{user}nobody:x:65534:65534:nobody:/:/bin/false\n"
            )),
        ),
        ("/etc/group", file(format!("root:x:0:\nuser:x:{GUEST_ID}:\nnogroup:x:65534:\n"))),
        ("/etc/hostname", file(format!("{HOSTNAME}\n"))),
        ("/etc/hosts", file(HOSTS.into())),
        ("/etc/manpath.config", file("MANDATORY_MANPATH /usr/share/man\n".into())),
        ("/etc/host.conf", file("multi on\n".into())),
        ("/etc/nsswitch.conf", file("passwd: files\ngroup: files\nhosts: files\n".into())),
        (
            "/etc/resolv.conf",
            file("# There is no name server.\nnameserver 127.0.0.1\noptions attempts:1 timeout:1\n".into()),
        ),
    ];
    let mut nodes: Nodes = fixed.into_iter().map(|(path, node)| (path.into(), node)).collect();
    nodes.extend(survey.identity.clone().map(|text| (GIT_CONFIG.into(), Node::File(text))));
    nodes.insert(home, Node::Scratch { mode: 0o700 });
    nodes
}

/// The programs that we add, in `bin` and `run` beneath `own`.
pub(super) fn own_programs(survey: &Survey, own: &Path) -> Vec<(PathBuf, Node)> {
    let connect = include_str!("connect.sh").replace("@PROXY_PORT@", &PROXY_PORT.to_string());
    let python = survey.python.as_ref().ok();
    let pythons =
        python.and_then(python_script).into_iter().flat_map(|it| [("python", it.clone()), ("python3", it)]);
    let scripts = pythons.chain([("fumehood-connect", connect.into())]);
    let layer = python
        .filter(|_| survey.has_layer)
        .map(|python| layer::nodes(python, &survey.scripts, &own.join("run")));
    scripts
        .map(|(name, text)| (own.join("bin").join(name), Node::Script(text)))
        .chain(layer.into_iter().flatten())
        .collect()
}

/// The script for `python` and `python3`, unless a virtual environment has both. A link would not do: Python would take
/// the link's path for its own, and write that into the environments and scripts that it makes.
fn python_script(python: &crate::system::discover::Python) -> Option<Vec<u8>> {
    let quoted =
        shlex::bytes::try_quote(python.executable.as_os_str().as_encoded_bytes()).unwrap_or_default();
    python.environment.is_none().then(|| [b"#!/bin/sh\nexec ", &*quoted, b" \"$@\"\n"].concat())
}

/// The guards over the grants. A guard only covers what the guest would see anyway, so a planted link that redirects
/// one reveals nothing.
fn guards(survey: &Survey) -> Nodes {
    let is_writable = |path: &Path| survey.host_access(path) == Some(Access::Write);
    let is_grant = |path: &Path| survey.grants.iter().any(|(grant, _)| grant.real == path);
    let mut guards = Nodes::new();

    // Renaming a folder or link on the way to something would get around its rule, now or at the next start.
    let guarded = survey.grants.iter().map(|(grant, _)| grant).chain(&survey.sealed).chain(&survey.hidden);
    let triggers = survey.triggers.sealed.iter().map(|(path, kind)| (path, kind.node(path)));
    let sealed = survey.sealed.iter().map(|traced| (&traced.real, Node::Seal)).chain(triggers);
    let links =
        guarded.clone().flat_map(|traced| &traced.links).map(|link| &link.path).chain(&survey.triggers.links);
    let folders = guarded
        .map(|traced| &traced.real)
        .chain(sealed.clone().map(|it| it.0))
        .filter_map(|path| path.parent());
    let movable = links.map(PathBuf::as_path).chain(folders).flat_map(Path::ancestors);
    guards.extend(
        movable.filter(|path| is_writable(path) && !is_grant(path)).map(|path| (path.to_owned(), Node::Pin)),
    );
    guards.extend(
        sealed
            .filter(|(path, _)| is_writable(path) && !is_grant(path))
            .map(|(path, node)| (path.clone(), node)),
    );
    let hidden: BTreeSet<_> = survey
        .hidden
        .iter()
        .map(|traced| &*traced.real)
        .filter(|path| survey.host_access(path).is_some())
        .collect();
    guards.extend(hidden.iter().map(|&path| (path.to_owned(), Node::Hide)));
    guards.retain(|path, _| !path.ancestors().skip(1).any(|above| hidden.contains(above)));
    guards
}

#[cfg(test)]
mod tests {
    use fumehood_jail::plan::Limits;

    use super::*;
    use crate::system::discover::{Footprint, Link, Python, Traced};

    fn traced(real: &str, links: &[(&str, &str)]) -> Traced {
        let links = links.iter().map(|(path, real)| Link { path: path.into(), real: real.into() }).collect();
        Traced { real: real.into(), links }
    }

    #[test]
    fn a_project_with_grants_guards_and_an_interpreter_in_a_home() {
        let prefix = "/home/me/.pyenv/versions/3.12";
        let footprint = Footprint { paths: vec![prefix.into()], links: vec![] };
        let usr =
            Entry { path: "/usr".into(), node: Node::Host { source: "/usr".into(), access: Access::System } };
        let survey = Survey {
            root: crate::settings::Root::Default,
            system: vec![usr],
            gpus: Default::default(),
            workspace: Workspace::Named("/srv/project".into()),
            grants: vec![
                (traced("/srv/project", &[("/home/me/project", "/srv/project")]), Access::Write),
                (traced("/data", &[("/srv/project/input", "/data")]), Access::Read),
            ],
            sealed: vec![
                traced("/srv/project/.git/config", &[]),
                traced("/home/me/.ssh", &[("/srv/project/.git/hooks", "/home/me/.ssh")]),
            ],
            hidden: vec![
                traced("/srv/project/conf/.env", &[]),
                traced("/home/me/.local/state/fumehood", &[]),
            ],
            python: Ok(Python {
                executable: format!("{prefix}/bin/python3.12").into(),
                environment: None,
                sees_base: true,
                interpreter: PathBuf::new(),
                library: PathBuf::new(),
                footprint,
            }),
            has_layer: false,
            scripts: Vec::new(),
            forkable: false,
            hiding: Default::default(),
            triggers: Default::default(),
            repository: None,
            staged: Vec::new(),
            stages_copies: false,
            toolchains: Default::default(),
            caches: Vec::new(),
            identity: Some(String::new()),
            guards_config: true,
            node: None,
            profiles: vec![],
            shell: "/bin/bash".into(),
            limits: Limits { memory: 1 << 30, processes: 512, cpus: Some(1.5), scratch: 1 << 29 },
            warnings: vec![],
        };
        insta::assert_snapshot!(plan(&survey, Path::new("unused")));
    }
}
