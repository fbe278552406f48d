//! Links the binary so that it starts sooner.

use std::env;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Patterns for the functions that a start runs, which `make start-order` writes. A stale list costs only speed.
const START_ORDER: &str = include_str!("start-order.txt");

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let target = |key: &str| env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    if target("OS") != "linux" {
        return Ok(());
    }
    // Each shared library costs every start a fifth of a millisecond, so the unwinder is linked statically.
    if target("ENV") == "gnu" && !target("FEATURE").contains("crt-static") {
        println!("cargo::rustc-link-lib=static:-bundle,+whole-archive=gcc_eh");
    }
    if env::var("PROFILE")? == "release" {
        gather_the_start(&PathBuf::from(env::var("OUT_DIR")?))?;
    }
    Ok(())
}

/// A start runs a tenth of the code, in four processes that each fault it in anew. Side by side it takes fewer faults.
fn gather_the_start(out: &Path) -> Result<(), Box<dyn Error>> {
    let sections: String =
        START_ORDER.lines().map(|name| format!("*(.text.{name} .text.unlikely.{name})\n")).collect();
    let script = out.join("start.ld");
    fs::write(&script, format!("SECTIONS {{ .text.start : {{\n{sections}}} }} INSERT BEFORE .text;\n"))?;
    let argument = format!("-T{}", script.display());
    // GNU ld and lld take such a script. gold and mold do not, and `mold -run` shows only in this variable.
    println!("cargo::rerun-if-env-changed=MOLD_PATH");
    if links_with(&argument, out)? {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    Ok(())
}

/// Whether the linker that will link the binary links an empty program with this argument.
fn links_with(argument: &str, out: &Path) -> Result<bool, Box<dyn Error>> {
    let source = out.join("probe.rs");
    fs::write(&source, "fn main() {}")?;
    let linked = Command::new(env::var("RUSTC")?)
        .args(["--target", &env::var("TARGET")?, &format!("-Clink-arg={argument}"), "--out-dir"])
        .args([out, &source])
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(env::var("CARGO_ENCODED_RUSTFLAGS")?.split_terminator('\x1f'))
        .output()?;
    Ok(linked.status.success())
}
