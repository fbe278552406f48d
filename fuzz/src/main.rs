//! Fuzzes the decoder that `FUMEHOOD_DECODER` names. `scripts/fuzz` runs this for each.
#![no_main]
#![expect(clippy::unwrap_used, reason = "in a test, a panic is the report")]

use std::sync::LazyLock;

use fumehood_fuzz::{Decoder, decoders, seeds};

static CHOSEN: LazyLock<Decoder> = LazyLock::new(|| {
    let name = std::env::var("FUMEHOOD_DECODER").unwrap_or_default();
    decoders().find(|(known, _)| *known == name).unwrap_or_else(|| {
        decoders().for_each(|(name, _)| println!("{name}"));
        std::process::exit(0)
    })
});

libfuzzer_sys::fuzz_target!(
    init: {
        for (index, seed) in seeds(CHOSEN.0).iter().enumerate() {
            std::fs::write(format!("{}/seed-{index}", std::env::var("FUMEHOOD_CORPUS").unwrap()), seed).unwrap();
        }
    },
    |input: &[u8]| CHOSEN.1(input)
);
