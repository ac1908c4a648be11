//! Whatever a header says, the cuts cover the file exactly once.
#![no_main]

use tender_codec::{
    CutSizes, Cutter, Outline, Pickle, ShardIndex, Splice, StrippedIndex, StrippedTorch,
    TensorView, TorchArchive,
};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    ShardIndex::parse(file);
    StrippedIndex::of(file);
    if let StrippedTorch::Rewritten(splices) = StrippedTorch::of(&file).unwrap() {
        let fits = |range: &std::ops::Range<u64>| {
            range.start <= range.end && range.end <= file.len() as u64
        };
        assert!(
            splices.iter().all(|splice| !matches!(splice, Splice::Kept(range) if !fits(range)))
        );
    }
    if let Some(archive) = TorchArchive::open(&file, 0..file.len() as u64).unwrap()
        && let Some(pickle) = Pickle::read(&archive.pickle)
    {
        for view in pickle.top().entries().filter_map(|(_, value)| TensorView::of(value)) {
            let bytes = archive.bytes_of(&file, &view).unwrap();
            assert!(
                bytes
                    .is_none_or(|bytes| bytes.start <= bytes.end && bytes.end <= file.len() as u64)
            );
        }
    }
    let sizes = CutSizes { chunk_bytes: 1024, tensor_bytes_min: 16 };
    let mut cutter = Cutter::new(Outline::of(&file).unwrap().tensors, sizes);
    let mut end = 0;
    while let Some(cut) = cutter.next(&file).unwrap() {
        assert!(cut.offset == end && cut.length > 0);
        end += cut.length as u64;
    }
    assert_eq!(end, file.len() as u64);
});
