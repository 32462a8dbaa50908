//! Asks every question of arbitrary bytes. An error is fine; a panic, hang or huge allocation is not.
//!
//! It needs nightly Rust and cargo-fuzz. From the checkout:
//!
//!     .venv/bin/python -m tests.native.fuzz_seeds native/fuzz/corpus/elf
//!     cd native && cargo +nightly fuzz run -s none -a --codegen-units 16 elf -- \
//!         -max_total_time=600 -timeout=20 -malloc_limit_mb=300

#![no_main]

use std::sync::LazyLock;

use avxkit_core::{Binary, FEATURES, FileOffset, Goal, Selector, route};

static EVERY_FEATURE: LazyLock<Vec<String>> =
    LazyLock::new(|| FEATURES.iter().map(|f| f.name.to_owned()).collect());

libfuzzer_sys::fuzz_target!(
    init: {
        // On one thread, an input's coverage is the same each time.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1);
        pool.use_current_thread().build_global().unwrap();
    },
    |data: &[u8]| ask_everything(data)
);

fn ask_everything(data: &[u8]) {
    let Ok(binary) = Binary::from_bytes(data.to_vec()) else {
        return;
    };
    // The first look-up keeps its analysis, and the other questions share it.
    let offsets: Vec<_> = (0..data.len() as u64).step_by(61).map(FileOffset).collect();
    let locations = binary.locate(&offsets).unwrap_or_default();
    for location in locations.iter().flatten().take(4) {
        if let Ok(Some(call)) = binary.call_ending_at(location.address) {
            let goal = Goal {
                file: Some(0),
                address: Some(location.address),
                symbol: None,
            };
            let _ = route(&[&binary], 0, &call, goal);
        }
    }
    let _ = binary.entry_offsets(&Selector::Name("entry".into()));
    let _ = binary.imports();
    let addresses: Vec<_> = locations.iter().flatten().map(|at| at.address).collect();
    let _ = binary.hints(&addresses);
    let Ok(scan) = binary.scan(&EVERY_FEATURE, true) else {
        return;
    };
    assert!(scan.instructions + scan.undecoded_bytes <= data.len() as u64);
    for found in scan.functions.iter().chain(&scan.undecoded).take(2) {
        assert!(found.tally.ymm + found.tally.zmm <= found.tally.instructions);
        for listing in binary.listings(&Selector::Address(found.address)).unwrap() {
            let listed: usize = listing.lines.iter().map(|line| line.encoding.len()).sum();
            assert_eq!(listed as u64, listing.function.size);
        }
    }
}
