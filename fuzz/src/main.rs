#![no_main]

use std::sync::LazyLock;

use millpond_fuzz::Family;

static FAMILY: LazyLock<Family> = LazyLock::new(Family::from_environment);

libfuzzer_sys::fuzz_target!(init: FAMILY.sow(), |input: &[u8]| {
    FAMILY.feed(input);
});
