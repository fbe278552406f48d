//! `packages`: virtual environments that are built once, in a sandbox, and then only read.
//!
//! `environments/KEY/` holds a lock, a folder for each attempt, and last of all the link `ready` to the one
//! that succeeded. So a build that is killed leaves nothing that could pass for a whole environment.

mod build;
mod installer;
mod relocate;

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ring::digest::{SHA256, digest};
use serde_json::json;

use self::installer::{InstallerSettings, check_out_of_reach};
pub(crate) use self::relocate::relocate_commands;
#[cfg(target_os = "linux")]
use super::images;
use crate::settings::{Root, Settings};
use crate::system::discover;
use crate::system::state::{self, Folder};
use crate::values::Result;

fn writable(settings: &Settings) -> Vec<PathBuf> {
    let given =
        settings.workspace.named().into_iter().chain(settings.grants.write.iter().map(PathBuf::as_path));
    given.filter_map(|path| path.canonicalize().ok()).collect()
}

fn requirements(settings: &Settings) -> Vec<String> {
    let sorted =
        std::collections::BTreeSet::from_iter(settings.packages.iter().map(|it| it.trim().to_owned()));
    sorted.into_iter().collect()
}

/// The image with one more layer, in which its own pip has installed the packages. That is cached as a build's step is.
#[cfg(target_os = "linux")]
pub(crate) async fn on_image(
    work: &images::Work,
    image: fumehood_image::Image,
    settings: &Settings,
) -> Result<fumehood_image::Image> {
    let (writable, packages) = (writable(settings), requirements(settings));
    let installer = InstallerSettings::read(&settings.caller_env, None, &writable)?;
    let python = settings.python.clone().unwrap_or("python3".into());
    // As root, and in a folder that is no part of the layer.
    let recipe = images::Recipe {
        user: String::new(),
        working_dir: String::new(),
        mounts_workspace: Some(true),
        needs_trust: true,
        ..images::Recipe::of(&image, settings)
    };
    let inputs = (python.to_string_lossy(), &packages, installer.identity(), &recipe.env);
    let key = work.now(|_| fumehood_image::Store::step_key(&image.layers, &inputs))?;
    // Sandboxes that start together wait for the first one's install.
    let folder = state::folder(Folder::Environments)?.join(key.hex());
    let _lock = match work.now(|store| store.cached(&key))? {
        Some(_) => None,
        None => Some(lock(&folder).await.map_err(|error| state::unusable(&folder, error))?),
    };
    let step = match work.now(|store| store.cached(&key))? {
        Some(step) => step,
        None => {
            let root = Root::Unpacked(work.run(|store| recipe.unpack(store)).await?.into());
            let sandbox = build::run(
                None,
                &python,
                &json!(installer),
                &Settings { root, ..settings.clone() },
                &writable,
            )
            .await?;
            let layer = images::commit_layer(&sandbox.core, work).await?;
            sandbox.end().await?;
            work.run(move |store| store.remember(&key, layer, None)).await?
        }
    };
    work.run(move |store| {
        store.extend(&image, step.layer, &format!("pip install {}", packages.join(" ")), step.time)
    })
    .await
}

/// The environment that has the configured packages, built if need be.
pub(crate) async fn environment(settings: &Settings) -> Result<PathBuf> {
    let writable = writable(settings);
    let found = discover::python(settings.python.as_deref(), &writable, &settings.caller_env)?;
    check_out_of_reach(&found.interpreter, &writable)?;
    let installer = InstallerSettings::read(&settings.caller_env, Some(&found), &writable)?;
    let python = found.interpreter;
    let packages = requirements(settings);

    let installed = python.metadata().map(|metadata| (metadata.mtime(), metadata.size())).ok();
    let key =
        digest(&SHA256, format!("{:?}", (&python, installed, &packages, installer.identity())).as_bytes());
    let folder = state::folder(Folder::Environments)?.join(hex::encode(&key.as_ref()[..16]));
    let unusable = |error| state::unusable(&folder, error);
    let ready = || folder.join("ready").canonicalize().ok();
    if let Some(environment) = ready() {
        return Ok(environment);
    }
    let _lock = lock(&folder).await.map_err(unusable)?;
    if let Some(environment) = ready() {
        return Ok(environment);
    }

    remove_attempts(&folder);
    // A new name, since the processes of a killed attempt may not all have ended yet.
    let attempt = folder.join(format!("{:08x}", fastrand::u32(..)));
    fs::create_dir(&attempt).map_err(unusable)?;
    let built = async {
        build::run(Some(&attempt), &python, &json!(installer), settings, &writable).await?.end().await
    };
    built.await.inspect_err(|_| remove_attempts(&folder))?;
    let environment = attempt.join("env");
    let publish = || {
        // Package code ran in there, and could have left a link to any folder of the host's.
        environment.symlink_metadata()?.is_dir().then_some(()).ok_or(io::ErrorKind::NotADirectory)?;
        #[cfg(target_os = "linux")]
        rustix::fs::syncfs(File::open(&attempt)?)?;
        std::os::unix::fs::symlink(&environment, folder.join("ready"))
    };
    publish().map_err(unusable)?;
    Ok(environment)
}

/// Waits without blocking, so that the caller can give up.
async fn lock(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let file = File::create(folder.join("lock"))?;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(50)).await,
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

/// What cannot be removed now only takes space, and is tried again by the next build.
fn remove_attempts(folder: &Path) {
    for entry in
        fs::read_dir(folder).into_iter().flatten().flatten().filter(|entry| entry.file_name() != "lock")
    {
        #[cfg(target_os = "linux")]
        fumehood_jail::tree::remove(&entry.path()).ok();
    }
}
