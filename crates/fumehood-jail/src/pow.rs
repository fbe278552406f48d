//! Tokio's scheduler is all that wants the C maths library, for `pow` alone, and loading that takes a thirtieth of a
//! whole run. With this in the `fumehood` binary, the linker leaves it out.

// SAFETY: this has the signature and the meaning of the C function whose name it takes.
#[expect(unsafe_code, reason = "it is exported by name")]
#[unsafe(no_mangle)]
extern "C" fn pow(base: f64, exponent: f64) -> f64 {
    libm::pow(base, exponent)
}
