//! The codec on one core, for the benchmark: `speed FILE ROUNDS` prints one JSON object.
//!
//! Encoding includes parsing, hashing and the trial decode. Decoding includes the hash check.

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use tender_codec::{Codec, CutSizes, Cutter, Hash, Outline};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, path, rounds] = &arguments[..] else { return Err("usage: speed FILE ROUNDS".into()) };
    let file = std::fs::read(path)?;
    let mut codec = Codec::default();
    let (mut encode, mut decode, mut stored) = (Vec::new(), Vec::new(), 0);
    for _ in 0..rounds.parse()? {
        let start = Instant::now();
        let mut cutter = Cutter::new(Outline::of(&file)?.tensors, CutSizes::default());
        let mut frames = Vec::new();
        while let Some(cut) = cutter.next(&file)? {
            let chunk = &file[cut.offset as usize..][..cut.length];
            frames.push((Hash::of(chunk), codec.encode(chunk, cut.element)?));
        }
        encode.push(start.elapsed().as_secs_f64());

        let start = Instant::now();
        for (hash, frame) in &frames {
            black_box(codec.decode(frame, &[], hash)?);
        }
        decode.push(start.elapsed().as_secs_f64());
        stored = frames.iter().map(|(_, frame)| frame.len()).sum();
    }
    println!(
        "{}",
        serde_json::json!({"bytes": file.len(), "stored": stored, "encode": encode, "decode": decode})
    );
    Ok(())
}
