//! The caller's own terminal.

use std::io::{self, IsTerminal};

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr};

/// Whether standard input is a terminal that reading would get us stopped for.
pub(crate) fn is_in_background() -> bool {
    tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

/// Whether a person is at all three streams.
pub(crate) fn is_interactive() -> bool {
    io::stdin().is_terminal()
        && io::stdout().is_terminal()
        && io::stderr().is_terminal()
        && !is_in_background()
}

/// Rows and columns.
pub(crate) fn size() -> (u16, u16) {
    tcgetwinsize(io::stdout())
        .ok()
        .filter(|size| size.ws_col > 0)
        .map_or((24, 80), |size| (size.ws_row, size.ws_col))
}

/// While this lives, keys go to the guest's terminal as they are: Ctrl-C and Ctrl-Z are its to act on.
pub(crate) struct RawMode(Termios);

impl RawMode {
    pub(crate) fn enter() -> io::Result<Self> {
        let saved = tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(saved))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // A guest can print a query that the terminal answers as if it were typed. Flushing keeps such an
        // answer from reaching the caller's shell.
        tcsetattr(io::stdin(), OptionalActions::Flush, &self.0).ok();
    }
}
