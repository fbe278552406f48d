//! The conformance suite, on the providers that need no engine.

use crate::support::config;

crate::conformance::suite! {
    native = config();
    landlock = config().isolation("landlock");
    local = config().provider("local");
    process = config().provider("process");
}
