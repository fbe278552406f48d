//! Mends the commands that a guest's pip made, once a snapshot has brought them to another path.
//!
//! Their first lines name the Python of the sandbox that they were made in. In the `landlock` mode each has its own.

use crate::backend::{LAYER, RELOCATABLE_HEAD, files};
use crate::services::core::Core;
use crate::services::files::{list, read};
use crate::values::FileKind;

/// An installer's scripts have a few lines. Larger files are compiled programs.
const MAX_SCRIPT: u64 = 256 << 10;

/// The files are the guest's, so one that cannot be read or written is left as it is.
pub(crate) async fn relocate_commands(core: &Core) {
    let folder = core.facts.temp.join(LAYER).join("bin");
    let entries = list(core, &folder).await.unwrap_or_default();
    for entry in entries.iter().filter(|it| it.kind == FileKind::File && it.size <= MAX_SCRIPT) {
        let path = folder.join(&entry.name);
        if let Some(script) = read(core, &path).await.ok().as_deref().and_then(relocatable) {
            files::fill(core.backend(), &path, &script, None).await.ok();
        }
    }
}

fn relocatable(script: &[u8]) -> Option<Vec<u8>> {
    // Where the path does not fit a `#!` line, installers have `sh` execute it.
    let lines = if script.starts_with(b"#!/bin/sh\n'''exec'") { 3 } else { 1 };
    let (head, body) = script.split_at(memchr::memchr_iter(b'\n', script).nth(lines - 1)? + 1);
    let is_ours = memchr::memmem::find(head, format!("/run/{LAYER}/bin/python").as_bytes()).is_some();
    (head.starts_with(b"#!") && is_ours).then(|| [RELOCATABLE_HEAD.as_bytes(), body].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_head_that_names_a_sandboxs_own_python_is_replaced() {
        let mended = Some(format!("{RELOCATABLE_HEAD}main()\n").into_bytes());
        assert_eq!(relocatable(b"#!/.fumehood/run/venv/bin/python3\nmain()\n"), mended);
        let quoted = b"#!/bin/sh\n'''exec' \"/a b/run/venv/bin/python\" \"$0\" \"$@\"\n' '''\nmain()\n";
        assert_eq!(relocatable(quoted), mended);
        for other in
            ["#!/usr/bin/python\n/run/venv/bin/python\n", "# /run/venv/bin/python\n", RELOCATABLE_HEAD, ""]
        {
            assert_eq!(relocatable(other.as_bytes()), None, "{other}");
        }
    }
}
