//! A private virtual environment on top of a read-only Python, so that a guest's own `pip install` works.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use fumehood_jail::plan::Node;
use serde_json::Value;

use crate::backend::{LAYER, RELOCATABLE_HEAD};
use crate::system::discover::Python;

/// `temp` is the guest's folder for our temporary files.
pub(super) fn prefix(temp: impl AsRef<Path>) -> PathBuf {
    temp.as_ref().join(LAYER)
}

/// The commands of the environment beneath, such as `pytest`, whose first line would run them without the layer.
pub(super) fn scripts(python: &Python) -> Vec<PathBuf> {
    let Some(folder) = python.environment.as_ref().map(|environment| environment.join("bin")) else {
        return Vec::new();
    };
    let interpreter = folder.join("python");
    let is_script = |path: &PathBuf| {
        let mut head = Vec::new();
        File::open(path).and_then(|file| file.take(1024).read_to_end(&mut head)).ok();
        // Where the path is too long for a `#!` line, installers have `sh` execute it on the second.
        let start =
            head.strip_prefix(b"#!/bin/sh\n'''exec'").or(head.strip_prefix(b"#!")).unwrap_or_default();
        let line = start.split(|&byte| byte == b'\n').next().unwrap_or_default();
        memchr::memmem::find(line, interpreter.as_os_str().as_encoded_bytes()).is_some()
    };
    let files = fs::read_dir(&folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|it| it.file_type().is_ok_and(|it| it.is_file()));
    files.map(|entry| entry.path()).filter(is_script).collect()
}

/// What `python -m venv` would make, with a `.pth` file that brings in the environment beneath.
pub(super) fn nodes(python: &Python, scripts: &[PathBuf], temp: &Path) -> Vec<(PathBuf, Node)> {
    let (prefix, site) = (prefix(temp), Path::new("lib").join(&python.library).join("site-packages"));
    let home = python.interpreter.parent().unwrap_or(Path::new("/")).display();
    let sees_base = python.environment.is_none() || python.sees_base;
    let settings = format!("home = {home}\ninclude-system-site-packages = {sees_base}\n");
    // A JSON string is a Python one too.
    let beneath =
        python.environment.iter().map(|environment| Value::from(environment.join(&site).to_string_lossy()));
    let pth = beneath.map(|folder| format!("import site; site.addsitedir({folder})\n")).collect();
    let pip = script("run_module('pip', run_name='__main__', alter_sys=True)");
    let run = |path: &Path| {
        script(&format!("run_path({}, run_name='__main__')", Value::from(path.to_string_lossy())))
    };
    let nodes = [
        ("pyvenv.cfg".into(), Node::File(settings)),
        ("lib64".into(), Node::Link("lib".into())),
        ("bin/python".into(), Node::Link(python.interpreter.clone())),
        ("bin/python3".into(), Node::Link("python".into())),
        ("bin/pip".into(), pip.clone()),
        ("bin/pip3".into(), pip),
        (site.join("beneath.pth"), Node::File(pth)),
    ];
    let scripts = scripts.iter().filter_map(|it| Some((Path::new("bin").join(it.file_name()?), run(it))));
    // Ours replace a script of the same name.
    let all = BTreeMap::<PathBuf, _>::from_iter(scripts.chain(nodes));
    all.into_iter().map(|(path, node)| (prefix.join(path), node)).collect()
}

/// Makes this `call` of `runpy`.
fn script(call: &str) -> Node {
    Node::Script(format!("{RELOCATABLE_HEAD}import runpy\nrunpy.{call}\n").into())
}
