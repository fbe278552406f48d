//! Mounts a guard again when the host has changed the file beneath it.

use std::path::{Path, PathBuf};

use fumehood_jail::Failure;
use fumehood_jail::ledger::Item;
use fumehood_jail::plan::{Entry, Node};
use fumehood_jail::protocol::{FileCall, FileReply, Request, Restored};

use super::super::socket::{self, Socket};
use super::super::with_launcher;
use super::guard::{Event, Guard, Stamp, stamp};
use super::triggers::MOST_GUARDS;
use super::{Guards, STEP, git_config};
use crate::values::{Error, Result};

impl Guards {
    /// Mounts the missing guards. Unless `is_thorough`, only a change that inotify reported starts a check.
    pub(super) fn remount(&mut self, init: &Socket, is_thorough: bool) -> Result<()> {
        self.check_grants()?;
        let Some(mounts) = &self.mounts else { return Ok(()) };
        let changed = self.watches.take();
        let concerns = |path: &PathBuf| {
            let beneath = |first: Option<&PathBuf>| first.is_some_and(|first| first.starts_with(path));
            beneath(mounts.range(path.clone()..).next().map(|it| it.0))
                || beneath(self.hidden_names.range(path.clone()..).next())
        };
        let is_concerned = is_thorough || changed.as_ref().is_none_or(|paths| paths.iter().any(concerns));
        let tops = changed.map_or_else(|| self.hidden.grants.clone(), Vec::from_iter);
        let matches = self.hidden.scan(&tops, |folder| self.watches.add(folder))?;
        if !is_concerned && matches.is_empty() {
            return Ok(());
        }
        for path in Vec::from_iter(matches.into_iter().filter(|path| self.hidden.can_cover(path))) {
            // A guest that wrote the file itself would otherwise find it empty, and not know why.
            if self.mounts.as_ref().is_some_and(|mounts| !mounts.contains_key(&path))
                && !self.is_idle(init)?
            {
                let path = path.display();
                self.warnings
                    .push(format!("{path} is new and matches `hide`, so the guest now sees it empty."));
            }
            self.track(&path, Node::Hide, false);
        }
        self.trace_hidden();
        let stale = self.stale()?;
        if stale.is_empty() {
            return Ok(());
        }
        stale.iter().try_for_each(|(path, _)| self.make_mount_point(init, path))?;
        let outcomes = self.mount(init, &stale)?;
        // One that has gone stays stale, and is tried again.
        for ((path, stamp), outcome) in stale.into_iter().zip(outcomes).filter(|it| it.1 != Restored::Gone) {
            self.watch_around(&path);
            let before = self.mounts.as_mut().and_then(|mounts| mounts.get_mut(&path)?.text.take());
            if let Some(before) = before.filter(|_| outcome == Restored::Mounted)
                && !self.is_idle(init)?
            {
                self.vet(init, &path, &before)?;
            }
            let text = self.config_text(&path);
            if let Some(guard) = self.mounts.as_mut().and_then(|mounts| mounts.get_mut(&path)) {
                (guard.stamp, guard.text) = (Some(stamp), text.filter(|_| guard.node != Node::Hide));
            }
        }
        Ok(())
    }

    /// The guards whose file has changed.
    fn stale(&mut self) -> Result<Vec<(PathBuf, Stamp)>> {
        let (mut stale, mut noted, mut mounts) = (Vec::new(), Ok(()), self.mounts.take().unwrap_or_default());
        mounts.retain(|path, guard| {
            let now = stamp(path);
            let is_kept = self.review(path, guard, now).unwrap_or_else(|error| (noted = Err(error), true).1);
            match now {
                None => self.watch_around(path),
                Some(now) if is_kept && Some(now) != guard.stamp => stale.push((path.clone(), now)),
                Some(_) => {}
            }
            is_kept
        });
        self.mounts = Some(mounts);
        noted.map(|()| stale)
    }

    /// Stops the sweep from sparing a path once the host's file has left it. Says whether its guard is still needed.
    fn review(&mut self, path: &Path, guard: &mut Guard, now: Option<Stamp>) -> Result<bool> {
        let exemption = self.triggers.exemption(path);
        match exemption.and_then(|item| Some((item, guard.observe(path, now)?))) {
            None => {}
            Some((item, Event::Saved)) => self.note(item, path)?,
            Some((_, Event::Removed)) => self.note(Item::Forgotten, path)?,
            Some((item, Event::Expired)) => {
                self.triggers.end_exemption(path);
                self.note(Item::Forgotten, path)?;
                if item == Item::Trusted && guard.node != Node::Hide {
                    // Without a birth time, a later file could pass for it.
                    self.moved.extend(
                        guard.stamp.map(|(identity, _)| identity).filter(|(.., born)| born.is_some()),
                    );
                    return Ok(false);
                }
            }
        }
        Ok(match guard.node {
            // It is found again if it comes back.
            Node::Hide => now.is_some() || guard.is_missing(),
            Node::Pin => now.is_none() || path.is_symlink(),
            _ => true,
        })
    }

    /// An overlay may remember that a file was missing, and find it later. So an empty one is put in its way, to mount on.
    fn make_mount_point(&self, init: &Socket, path: &Path) -> Result<()> {
        let Some(top) = self.hidden.staged.iter().find(|folder| path.starts_with(folder)) else {
            return Ok(());
        };
        let call = |path: &Path, call| {
            let answer =
                init.ask_blocking::<Result<FileReply, i32>>(&Request::File(path.to_owned(), call), None);
            answer.map(|(reply, _)| reply.is_ok()).map_err(|error| socket::failed(STEP, &error))
        };
        let steps = Vec::from_iter(path.ancestors().take_while(|step| step != top));
        for step in steps.into_iter().rev() {
            if !call(step, FileCall::Stat { follow: false })? {
                let making = if step == path { FileCall::Create { mode: None } } else { FileCall::MakeDir };
                if !call(step, making)? {
                    let hint = "let the guest write that folder, or hide it whole";
                    return Err(Error::config(
                        STEP,
                        format_args!("{} has appeared, and cannot be hidden", path.display()),
                        hint,
                    ));
                }
            }
        }
        Ok(())
    }

    fn mount(&mut self, init: &Socket, stale: &[(PathBuf, Stamp)]) -> Result<Vec<Restored>> {
        let (mounts, scope) = (self.mounts.get_or_insert_default(), &self.triggers.scope);
        if mounts.len() > 2 * MOST_GUARDS {
            let hint = "hide their folders instead";
            return Err(Error::config(STEP, "there are too many files to hide", hint));
        }
        // A pin copies the mounts beneath it, so the pins come first.
        let mut entries = Vec::new();
        for path in stale.iter().flat_map(|(path, _)| path.ancestors().skip(1)) {
            let now = stamp(path);
            if scope.contains(path)
                && !scope.roots.contains(path)
                && self.pins.insert(path.to_owned(), now) != Some(now)
            {
                entries.push(Entry { path: path.to_owned(), node: Node::Pin });
            }
        }
        let cover = |path: &PathBuf| Some(Entry { path: path.clone(), node: mounts.get(path)?.node.clone() });
        let pins = Vec::from_iter(entries.iter().map(|pin| pin.path.clone()));
        entries.extend(stale.iter().filter_map(|(path, _)| cover(path)));
        let ((), namespaces) =
            init.ask_blocking(&Request::Namespaces, None).map_err(|error| socket::failed(STEP, &error))?;
        let reply = with_launcher(|launcher| launcher.guard(entries, &namespaces))?;
        let (outcome, _) = socket::receive_blocking::<Result<Vec<Restored>, Failure>>(&reply)
            .map_err(|error| Error::provider(STEP, error))?;
        let mut outcomes =
            outcome.map_err(|failure| Error::provider(failure.step, failure.cause))?.into_iter();
        let gone = pins.iter().zip(&mut outcomes).filter(|(_, outcome)| *outcome == Restored::Gone);
        gone.for_each(|(path, _)| _ = self.pins.remove(path));
        Ok(outcomes.collect())
    }

    fn vet(&mut self, init: &Socket, path: &Path, before: &[u8]) -> Result<()> {
        let cause = match git_config::vet_replacement(path, before) {
            Ok(warning) => {
                self.warnings.extend(warning);
                return Ok(());
            }
            Err(cause) => cause,
        };
        init.ask_blocking::<()>(&Request::EndAll, None).ok();
        let outcome = git_config::restore(path, before)
            .map_or("check it".into(), |()| "its earlier text is back".to_owned());
        let cause = format!(
            "{} was replaced while the guest ran, and cannot be checked ({cause}); {outcome}",
            path.display()
        );
        Err(Error::provider(STEP, cause))
    }
}
