//! Each parser of stored bytes, behind its hash check, with what must hold of anything that it accepts.

use std::sync::LazyLock;

use tender_codec::{Base, Codec, Hash};

use crate::journal::{Folded, Sealed, decode_summary};
use crate::manifest::ManifestPage;
use crate::table::Table;
use crate::write::Catalogue;
use crate::{MetaRef, State};

/// A manifest page names nothing outside its root.
pub fn manifest(bytes: &[u8]) {
    if let Some(ManifestPage::Leaf(entries)) = ManifestPage::decode(bytes) {
        for entry in entries.iter().filter(|entry| !entry.path.is_empty()) {
            assert!(
                entry
                    .path
                    .split(|&byte| byte == b'/')
                    .all(|part| !matches!(part, b"" | b"." | b".."))
            );
        }
    }
}

/// A pack's frame, the table that finds frames in packs, or a catalogue of tensors.
pub fn pack(codec: &mut Codec, bytes: &[u8]) {
    // `fuzz/seeds.py` codes its deltas against the same numbers.
    static BASE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        (0..8192u32).flat_map(|index| ((0x3c00 + index * 37 % 1024) as u16).to_le_bytes()).collect()
    });
    let bases = [Base { hash: Hash::default(), bytes: &BASE }; 2];
    assert!((0..=2).all(|count| codec.decode(bytes, &bases[..count], &Hash::default()).is_err()));
    if let Some(catalogue) = Catalogue::decode(bytes) {
        assert_eq!(Catalogue::decode(&catalogue.encode()), Some(catalogue));
    }
    if let Some(table) = Table::decode(bytes) {
        assert_eq!(Table::decode(&table.encode()).as_ref(), Some(&table));
        table
            .record(MetaRef { object: table.shelf.0, hash: Hash::default(), bytes: 0 })
            .stored_bytes();
    }
}

/// Lines of entries, which are given their hashes and folded; or the inside of a summary.
pub fn journal(bytes: &[u8]) {
    let mut folded = Folded::default();
    for (number, line) in (1..).zip(bytes.split(|&byte| byte == b'\n')) {
        let stored = [line, format!("\n{}\n", Hash::of(line)).as_bytes()].concat();
        let sealed = Sealed::parse(stored.into()).ok().flatten();
        folded.fold(number, sealed.filter(|sealed| sealed.entry.number == number).as_ref());
    }
    let summarised = decode_summary::<State>(bytes);
    for state in summarised.iter().chain([&*folded.state]) {
        state.named_objects();
        state.shelves.values().for_each(|shelf| _ = shelf.stored_bytes());
        assert!(
            state.names.values().all(|history| history.in_order().len() == history.versions.len())
        );
    }
}
