//! The start of a sandbox, from settings to its first interpreter.

use std::sync::Arc;

use fumehood_proxy::Rules;

use super::core::{Core, Unfinished};
use super::interpreter::{Interpreters, obtain_template};
use super::packages;
use super::snapshot::{self, Snapshot};
use crate::backend::Runner;
use crate::providers::Provider;
use crate::settings::{Hooks, Settings};
use crate::system::callbacks::Callbacks;
use crate::values::Result;

pub(crate) async fn start(
    mut settings: Settings,
    hooks: Hooks,
    rules: Rules,
    callbacks: Callbacks,
) -> Result<Interpreters> {
    let snapshot = match &settings.snapshot {
        Some(id) => Some(Snapshot::open(id).await?),
        None => None,
    };
    let mut warnings = Vec::new();
    #[cfg(target_os = "linux")]
    warnings.extend(find_image(&mut settings, snapshot.as_ref()).await?);
    if !settings.packages.is_empty() && !settings.root.is_image() {
        settings.python = Some(packages::environment(&settings).await?);
        tracing::debug!(environment = ?settings.python, "has the packages");
    }
    settings.needs_layer |= snapshot.as_ref().is_some_and(|(snapshot, _)| snapshot.has_packages());

    let has_preload = !settings.cells.preload.is_empty();
    let template = match if has_preload { (Provider::of(&settings)?.template)(&settings)? } else { None } {
        Some(recipe) => obtain_template(recipe).await.map(Some),
        None => Ok(None),
    };
    let cold = template
        .as_ref()
        .err()
        .map(|error| format!("The sandbox started cold, because its template failed: {}.", error.cause()));
    let mut core = Core::start(template.ok().flatten(), settings, hooks, rules, callbacks).await?;
    core.facts.warnings.extend(cold.into_iter().chain(warnings));
    if let Some((snapshot, archive)) = snapshot {
        let warnings = snapshot::restore(&core, &archive).await?;
        core.facts.warnings.extend(warnings);
        if snapshot.has_packages() {
            packages::relocate_commands(&core).await;
        }
    }

    let core = Arc::new(core.keep_if_asked()?);
    let (mut unfinished, interpreters) = (Unfinished(Some(core.clone())), Interpreters::new(core.clone()));
    // A launcher is what knows whether its policy can be had.
    if has_preload || matches!(core.facts.runner, Runner::Launcher { .. }) {
        interpreters.start_python().await?;
    }
    unfinished.0 = None;
    Ok(interpreters)
}

/// Unpacks the image that the settings or the snapshot name, for the native provider. May give a warning.
#[cfg(target_os = "linux")]
async fn find_image(
    settings: &mut Settings,
    snapshot: Option<&(Snapshot, std::fs::File)>,
) -> Result<Option<String>> {
    use crate::settings::Root;
    use crate::values::{Capability, Error};

    let (provider, step) = (Provider::of(settings)?, "restore the snapshot");
    let named = if let Root::Named(name) = &settings.root { Some(name.clone()) } else { None };
    let Some((stored, file)) = snapshot.and_then(|(snapshot, file)| Some((snapshot.stored_image()?, file)))
    else {
        match (named, &settings.user) {
            (Some(name), _) if provider.can(Capability::Users) => {
                settings.root = unpack_image(settings, &name, &name, None).await?
            }
            (None, Some(user)) => {
                let cause = "only an image has users to choose from, and the snapshot has none";
                return Err(Error::config(format_args!("run as {user}"), cause, "leave user out"));
            }
            _ => {}
        }
        return Ok(None);
    };
    if !provider.can(Capability::Users) {
        let cause = format!("it was taken on an image, which {} has no way to unpack", provider.title());
        return Err(Error::unsupported(step, cause, "use the native provider, with namespaces"));
    }
    settings.user = settings.user.take().or_else(|| stored.user.clone());
    // The copy shares the file's position, so the rest of the archive is read from where the layer ends.
    let layer = file.try_clone().map_err(|error| Error::provider(step, error))?;
    settings.root = unpack_image(settings, &stored.id, &stored.name, Some(layer)).await?;
    let other = named.filter(|name| ![&stored.id, &stored.name].contains(&name));
    Ok(other.map(|name| {
        format!("The sandbox runs on the snapshot's own image, {}, and not on {name}.", stored.name)
    }))
}

/// Gets the image that `lookup` names, with the settings' packages on top. `name` is what people know it by.
#[cfg(target_os = "linux")]
async fn unpack_image(
    settings: &Settings,
    lookup: &str,
    name: &str,
    restored: Option<std::fs::File>,
) -> Result<crate::settings::Root> {
    use super::images;
    use crate::settings::{Root, Rootfs};

    let (mut image, work) = images::obtain(settings, lookup, name).await?;
    if !settings.packages.is_empty() {
        image = packages::on_image(&work, image, settings).await?;
    }
    let recipe = images::Recipe::of(&image, settings);
    let rootfs = work.run(|store| recipe.unpack(store)).await?;
    work.finish();
    Ok(Root::Unpacked(Arc::new(Rootfs { image: Some((image, name.to_owned())), restored, ..rootfs })))
}
