//! A chunk that is coded against others decodes to the same bytes, and takes about what changed.

#![allow(clippy::unwrap_used)]

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tender_codec::{Base, Codec, CutSizes, Element, Fit, FrameError, Hash};

fn base(bytes: &[u8]) -> Base<'_> {
    Base { hash: Hash::of(bytes), bytes }
}

fn numbers() -> impl Iterator<Item = Element> {
    (1..).map_while(Element::number)
}

fn bytes_of(values: &[u64], width: usize) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width)).collect()
}

/// The frame's size, once it has been shown to decode, in a codec that has not seen the chunk.
fn difference(chunk: &[u8], element: Element, earlier: &[u8], half: usize) -> Option<usize> {
    let fit = Fit::best(chunk, element, earlier, half)?;
    let frame = Codec::default().encode_difference(chunk, base(earlier), fit)?;
    assert_eq!(Codec::default().decode(&frame, &[base(earlier)], &Hash::of(chunk)), Ok(chunk));
    assert_eq!(Codec::element_of(&frame), element);
    Some(frame.len())
}

/// Zeros of both signs, denormals, the largest numbers, infinities, and NaNs with payloads.
fn edges(element: Element) -> Vec<u64> {
    let bits = 8 * element.width();
    let mantissa = match element {
        Element::F8 => 3,
        Element::F16 => 10,
        Element::Bf16 => 7,
        Element::F32 => 23,
        _ => 52.min(bits - 2),
    };
    let (sign, fraction) = (1u64 << (bits - 1), (1u64 << mantissa) - 1);
    let infinity = (sign - 1) & !fraction;
    let positive = [0, 1, fraction, fraction + 1, infinity - 1, infinity, infinity | 5, sign - 1];
    positive.into_iter().flat_map(|bits| [bits, bits | sign]).collect()
}

#[test]
fn every_edge_value_of_every_type_can_follow_every_other() {
    assert_eq!(numbers().count(), 9);
    for element in numbers() {
        let (edges, width) = (edges(element), element.width());
        let pairs = edges.iter().flat_map(|&old| edges.iter().map(move |&new| (old, new)));
        let (olds, news): (Vec<_>, Vec<_>) = pairs.chain([(7, 7); 3001]).unzip();
        // A part of an element at the end, and a start that is aligned to nothing.
        for (skip, tail) in [(0, 0), (1, width - 1), (3, width / 2)] {
            let [old, new] = [&olds, &news]
                .map(|values| [vec![9; skip], bytes_of(values, width), vec![5; tail]].concat());
            assert!(difference(&new[skip..], element, &old[skip..], 0).is_some(), "{element:?}");
        }
    }
}

#[test]
fn every_widened_16_bit_float_costs_next_to_nothing() {
    // A header, and a byte for each plane of each exponent.
    const BYTES_MAX: usize = 64 + 4 * 256;
    let all = Vec::from_iter(0..=0xffff);
    let widened_f16 = |bits: u64| {
        let (exponent, fraction) = ((bits >> 10 & 31) as i32, bits & 0x3ff);
        let magnitude = match exponent {
            0 => (fraction as f32 * 2f32.powi(-24)).to_bits().into(),
            31 => 0x7f80_0000 | fraction << 13,
            _ => ((1024 + fraction) as f32 * 2f32.powi(exponent - 25)).to_bits().into(),
        };
        bits >> 15 << 31 | magnitude
    };
    for widen in [widened_f16, |bits| bits << 16] {
        let wide = bytes_of(&Vec::from_iter(all.iter().copied().map(widen)), 4);

        assert!(difference(&wide, Element::F32, &bytes_of(&all, 2), 0).unwrap() < BYTES_MAX);
        let half = wide.len() / 2;
        assert!(
            difference(&wide[half..], Element::F32, &bytes_of(&all, 2), half / 2).unwrap()
                < BYTES_MAX
        );
    }
}

#[test]
fn a_master_and_its_rounding_take_what_the_master_does_alone() {
    let mut rng = StdRng::seed_from_u64(1);
    let mut weight =
        |_| (0..6).map(|_| rng.random_range(-0.02..0.02f32)).sum::<f32>().to_bits().into();
    let masters: Vec<u64> = (0..250_000).map(&mut weight).collect();
    let rounded =
        Vec::from_iter(masters.iter().map(|bits| (bits + 0x7fff + (bits >> 16 & 1)) >> 16));
    let (master, rounded) = (bytes_of(&masters, 4), bytes_of(&rounded, 2));
    let plain = |bytes, element| Codec::default().encode(bytes, element).unwrap().len();
    let both =
        plain(&rounded, Element::Bf16) + difference(&master, Element::F32, &rounded, 0).unwrap();
    assert!(both * 1000 < plain(&master, Element::F32) * 1010);
}

fn rows(seed: u64, count: usize) -> Vec<String> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut row = |_| {
        format!(
            "{{\"prompt\": \"{}\", \"id\": {}}}\n",
            "Be helpful. ".repeat(9),
            rng.random::<u128>()
        )
    };
    (0..count).map(&mut row).collect()
}

#[test]
fn a_patch_takes_about_the_rows_that_changed_and_needs_its_very_bases() {
    let (old, mut new) = (rows(1, 6000), rows(1, 6000));
    new.iter_mut().step_by(100).zip(rows(2, 60)).for_each(|(row, other)| *row = other);
    new.remove(3);
    let (first, second, new) = (old[..2500].concat(), old[2500..].concat(), new.concat());
    let (bases, hash) =
        ([base(first.as_bytes()), base(second.as_bytes())], Hash::of(new.as_bytes()));
    let mut codec = Codec::default();
    let frame = codec.encode_patch(new.as_bytes(), &bases).unwrap();
    assert!(frame.len() < 60 * 100, "{}", frame.len());
    assert_eq!(codec.decode(&frame, &bases, &hash), Ok(new.as_bytes()));
    for wrong in [&[][..], &bases[..1], &[bases[1], bases[0]]] {
        assert_eq!(codec.decode(&frame, wrong, &hash), Err(FrameError::Malformed));
    }
}

#[test]
fn marks_find_a_shifted_chunk_and_not_one_that_only_shares_a_prompt() {
    let sizes = CutSizes::default();
    let (own, other) = (rows(1, 6000).concat(), rows(2, 6000).concat());
    let found_in = |text: &str| {
        let anchors = sizes.anchors(text.as_bytes());
        sizes.marks(own.as_bytes()).iter().filter(|mark| anchors.contains(mark)).count()
    };
    assert_eq!((found_in(&format!("shifted{own}")), found_in(&other)), (6, 0));
}

#[test]
fn numbers_without_a_container_are_coded_by_their_width() {
    let mut rng = StdRng::seed_from_u64(1);
    let tokens = Vec::from_iter((0..200_000).map(|_| rng.random_range(0..50_000)));
    let frame = Codec::default().encode(&bytes_of(&tokens, 4), Element::Bytes).unwrap();
    assert!(frame.len() < tokens.len() * 2 + 500, "{}", frame.len());
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_drift_round_trips_and_a_flipped_bit_never_yields_other_bytes(
        code in 1..=9u8, count in 900..9000usize, seed: u64, odds in 1..300u32, reach in 0..64u32, bit: prop::sample::Index,
    ) {
        let (element, mut rng) = (Element::number(code).unwrap(), StdRng::seed_from_u64(seed));
        let olds = Vec::from_iter((0..count).map(|_| rng.random::<u64>()));
        let mut drift = |old: &u64| if rng.random_ratio(1, odds + 3) { old.wrapping_add_signed(rng.random::<i64>() >> reach) } else { *old };
        let news = Vec::from_iter(olds.iter().map(&mut drift));
        let [old, new] = [olds, news].map(|values| bytes_of(&values, element.width()));
        prop_assert!(difference(&new, element, &old, 0).is_some());
        let (mut codec, fit) = (Codec::default(), Fit::best(&new, element, &old, 0).unwrap());
        let frames = [codec.encode_difference(&new, base(&old), fit), codec.encode_patch(&new, &[base(&old)])];
        for mut frame in frames.into_iter().flatten() {
            let bit = bit.index(frame.len() * 8);
            frame[bit / 8] ^= 1 << (bit % 8);
            if let Ok(decoded) = codec.decode(&frame, &[base(&old)], &Hash::of(&new)) {
                prop_assert_eq!(decoded, &new[..]);
            }
        }
    }
}
