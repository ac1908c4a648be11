//! Whatever a file holds, its chunks cover it once and decode to the same bytes.

#![allow(clippy::unwrap_used)]

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tender_codec::{Codec, CutSizes, Cutter, Element, Format, FrameError, Hash, Outline};

const SMALL: CutSizes = CutSizes { chunk_bytes: 1024, tensor_bytes_min: 16 };
const ELEMENTS: [Element; 12] = {
    use Element::*;
    [Bytes, F8, F16, Bf16, F32, F64, I8, I16, I32, I64, Block(18), Block(210)]
};

/// Values spread like trained weights.
fn weights(seed: u64, count: usize) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..count).map(|_| (0..6).map(|_| rng.random_range(-0.02..0.02f32)).sum()).collect()
}

fn f32_bytes(seed: u64, count: usize) -> Vec<u8> {
    weights(seed, count).into_iter().flat_map(f32::to_le_bytes).collect()
}

fn bf16_bytes(seed: u64, count: usize) -> Vec<u8> {
    weights(seed, count)
        .into_iter()
        .flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes())
        .collect()
}

fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn safetensors(tensor: &[u8]) -> Vec<u8> {
    let shape = tensor.len() / 4;
    with_header(
        &format!(
            r#"{{"w":{{"dtype":"F32","shape":[{shape}],"data_offsets":[0,{}]}}}}"#,
            tensor.len()
        ),
        tensor,
    )
}

fn npy(tensor: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({},), }}\n", tensor.len() / 4);
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), tensor]
        .concat()
}

fn gguf(tensor: &[u8]) -> Vec<u8> {
    let mut file = b"GGUF\x03\0\0\0".to_vec();
    file.extend([1u64, 0, 1].into_iter().flat_map(u64::to_le_bytes));
    file.extend(b"w\x01\0\0\0");
    file.extend((tensor.len() as u64 / 4).to_le_bytes());
    file.resize((file.len() + 12).next_multiple_of(32), 0);
    [&file, tensor].concat()
}

/// A zip as `torch.save` writes it, with no sizes in the local headers.
fn torch(tensor: &[u8]) -> Vec<u8> {
    let pickle =
        b"\x80\x02}(\x8c\x04stepK\x07\x8c\x01w(\x8c\x07storagectorch\nFloatStorage\n\x8c\x010tQu.";
    let (mut file, mut directory) = (Vec::new(), Vec::new());
    for (name, data) in [("a/data.pkl", &pickle[..]), ("a/data/0", tensor)] {
        let (size, name_length) =
            ((data.len() as u32).to_le_bytes(), (name.len() as u32).to_le_bytes());
        let offset = (file.len() as u32).to_le_bytes();
        directory.extend(
            [
                &b"PK\x01\x02"[..],
                &[0; 16],
                &size,
                &size,
                &name_length,
                &[0; 10],
                &offset,
                name.as_bytes(),
            ]
            .concat(),
        );
        file.extend([&b"PK\x03\x04"[..], &[0; 22], &name_length, name.as_bytes(), data].concat());
    }
    let [size, offset] = [directory.len(), file.len()].map(|value| (value as u32).to_le_bytes());
    [&file[..], &directory, b"PK\x05\x06", &[0; 8], &size, &offset, &[0; 2]].concat()
}

fn containers(tensor: &[u8]) -> [(Format, Vec<u8>); 5] {
    [
        (Format::Safetensors, safetensors(tensor)),
        (Format::Npy, npy(tensor)),
        (Format::Gguf, gguf(tensor)),
        (Format::Zip, torch(tensor)),
        (Format::ZipSeries, [torch(b""), torch(tensor)].concat()),
    ]
}

/// Stores and restores a file, and returns each chunk's hash and element.
fn round_trip(file: &Vec<u8>) -> Vec<(Hash, Element)> {
    let mut cutter = Cutter::new(Outline::of(file).unwrap().tensors, SMALL);
    let (mut codec, mut restored, mut chunks) = (Codec::default(), Vec::new(), Vec::new());
    while let Some(cut) = cutter.next(file).unwrap() {
        let chunk = &file[cut.offset as usize..][..cut.length];
        let frame = codec.encode(chunk, cut.element).unwrap();
        restored.extend_from_slice(codec.decode(&frame, &[], &Hash::of(chunk)).unwrap());
        chunks.push((Hash::of(chunk), cut.element));
    }
    assert_eq!(&restored, file);
    chunks
}

fn ratio(chunk: &[u8], element: Element) -> f64 {
    Codec::default().encode(chunk, element).unwrap().len() as f64 / chunk.len() as f64
}

#[test]
fn floats_shrink_to_the_entropy_of_their_exponents() {
    assert!(ratio(&bf16_bytes(1, 300_000), Element::Bf16) < 0.67);
    assert!(ratio(&f32_bytes(1, 300_000), Element::F32) < 0.835);
    assert!(ratio(&vec![0; 1 << 20], Element::F32) < 0.001);
}

#[test]
fn a_tensor_makes_the_same_chunks_in_every_container() {
    let tensor = f32_bytes(2, 1000);
    let expected: Vec<_> =
        tensor.chunks(SMALL.chunk_bytes).map(|chunk| (Hash::of(chunk), Element::F32)).collect();
    for (format, file) in containers(&tensor) {
        assert_eq!(Outline::of(&file).unwrap().format, Some(format));
        let mut chunks = round_trip(&file);
        chunks.retain(|(_, element)| *element == Element::F32);
        assert_eq!(chunks, expected, "{format:?}");
    }
}

#[test]
fn a_container_cut_short_anywhere_is_plain_bytes() {
    for (format, file) in &containers(&f32_bytes(3, 40))[..4] {
        for length in 0..file.len() {
            assert_eq!(
                Outline::of(&&file[..length]).unwrap(),
                Outline::default(),
                "{format:?} cut at {length}"
            );
        }
    }
}

#[test]
fn a_header_that_lies_is_plain_bytes() {
    let tensor =
        |name, start, end| format!(r#""{name}":{{"dtype":"F32","data_offsets":[{start},{end}]}}"#);
    for header in [
        tensor("past the end", 0, u64::MAX),
        format!("{},{}", tensor("a", 0, 64), tensor("overlapping", 32, 64)),
        format!("{},{}", tensor("a", 0, 64), tensor("backwards", 40, 8)),
    ] {
        let file = with_header(&format!("{{{header}}}"), &[1; 64]);
        assert_eq!(Outline::of(&file).unwrap(), Outline::default(), "{header}");
        round_trip(&file);
    }
}

#[test]
fn the_step_is_read_from_the_pickle() {
    let facts = Outline::of(&torch(&[0; 8])).unwrap().torch.unwrap();
    assert_eq!((facts.step, facts.is_dict, facts.has_optimizer), (Some(7), true, false));
}

#[test]
fn an_insertion_leaves_most_plain_chunks_alone() {
    let before = f32_bytes(4, 25_000);
    let after = [&before[..500], b"inserted", &before[500..]].concat();
    let known = round_trip(&before);
    assert!(known.len() > 50);
    assert!(round_trip(&after).iter().filter(|chunk| !known.contains(chunk)).count() <= 3);
}

#[test]
fn a_frame_from_a_newer_codec_is_named() {
    assert_eq!(
        Codec::default().decode(&[9, 0, 0], &[], &Hash::of(b"")),
        Err(FrameError::UnknownCodec(9))
    );
}

/// Noise, weights with special values among them, and runs, at any length and alignment.
fn chunk() -> impl Strategy<Value = Vec<u8>> {
    let special = [f32::NAN.to_bits() | 0x1234, f32::NEG_INFINITY.to_bits(), 1, 1 << 31];
    let piece = prop_oneof![
        prop::collection::vec(any::<u8>(), 0..2000),
        (any::<u64>(), 0..3000usize).prop_map(|(seed, count)| f32_bytes(seed, count)),
        (any::<u64>(), 0..3000usize).prop_map(|(seed, count)| bf16_bytes(seed, count)),
        (any::<u8>(), 0..9000usize).prop_map(|(byte, count)| vec![byte; count]),
        Just(special.into_iter().flat_map(u32::to_le_bytes).collect()),
    ];
    prop::collection::vec(piece, 0..4).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_chunk_round_trips_as_any_element(chunk in chunk()) {
        let mut codec = Codec::default();
        for element in ELEMENTS {
            let frame = codec.encode(&chunk, element).unwrap();
            prop_assert!(frame.len() <= chunk.len() + 5);
            prop_assert_eq!(codec.decode(&frame, &[], &Hash::of(&chunk)).unwrap(), &chunk[..]);
        }
    }

    #[test]
    fn a_flipped_bit_never_yields_other_bytes(chunk in chunk(), element in 0..ELEMENTS.len(), bit: prop::sample::Index) {
        let mut codec = Codec::default();
        let mut frame = codec.encode(&chunk, ELEMENTS[element]).unwrap();
        let bit = bit.index(frame.len() * 8);
        frame[bit / 8] ^= 1 << (bit % 8);
        if let Ok(decoded) = codec.decode(&frame, &[], &Hash::of(&chunk)) {
            prop_assert_eq!(decoded, &chunk[..]);
        }
    }

    #[test]
    fn a_damaged_container_round_trips(which in 0..5usize, edits: [(prop::sample::Index, u8); 3]) {
        let mut file = containers(&f32_bytes(5, 30))[which].1.clone();
        for (place, byte) in edits {
            *place.get_mut(&mut file) = byte;
        }
        round_trip(&file);
    }
}
