//! How a program that merely links this crate becomes the launcher: a constructor takes over before
//! its `main` when the environment says so.
#![expect(unsafe_code, reason = "this module and `sys` hold all of the project's unsafe code")]

use std::ffi::c_void;
use std::mem::zeroed;

use crate::{launcher, sys};

/// Set, to the owner's process id, in the environment of the launcher alone.
pub(crate) const MARKER: &str = "FUMEHOOD_LAUNCHER";

// The priority puts this ahead of the program's own constructors, which may start threads.
// SAFETY: the loader calls each entry of this section as a C function, and this one ignores its arguments.
#[unsafe(link_section = ".init_array.00101")]
#[used]
static CONSTRUCTOR: extern "C" fn() = enter;

extern "C" fn enter() {
    if let Some(owner) = std::env::var_os(MARKER) {
        // In a set-user-id program the environment is an attacker's.
        sys::run_and_exit(|| if is_set_id() { 125 } else { launcher::main(&owner) });
    }
}

/// Whether the program gained rights when it was executed.
pub(crate) fn is_set_id() -> bool {
    // SAFETY: `getauxval` has no precondition.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// Whether executing `/proc/self/exe` runs the constructor. It does not if we are a shared library.
pub(crate) fn is_in_executable() -> bool {
    let object_at = |address: *const c_void| {
        // SAFETY: `Dl_info` is plain pointers, and `dladdr` does not follow `address`.
        unsafe {
            let mut info: libc::Dl_info = zeroed();
            libc::dladdr(address, &mut info);
            info.dli_fbase
        }
    };
    // SAFETY: `getauxval` has no precondition.
    let program_headers = unsafe { libc::getauxval(libc::AT_PHDR) };
    // Naming the static also keeps the linker from dropping the object file that holds it.
    object_at(std::hint::black_box(&raw const CONSTRUCTOR).cast())
        == object_at(program_headers as *const c_void)
}
