//! What the writers store, and the rules that half of the schedules have.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

pub(crate) const STOCK: u64 = 7;
/// Two of the stock are a tensor and its fp32 master.
const ROUNDED: u64 = 5;
const MASTER: u64 = 6;
pub(crate) const EDITIONS: u64 = 3;

/// The file that a strip takes.
pub(crate) const OPTIMIZER: &[u8] = b"optimizer.pt";
/// The name that no rule touches.
pub(crate) const UNRULED: &str = "b";
/// How many of the others the rules keep.
pub(crate) const LAST: usize = 2;

pub(crate) const RULES: &str = r#"
[tier.cool]
url = "/cool"
usd_per_tb_month = 10

[tier.ice]
url = "s3://ice"
class = "archive"
usd_per_tb_month = 1

[[rule]]
name = ["a", "run"]
keep = "last=2"
keep_optimizer = "last=1"

[[rule]]
name = "a"
move = [{ to = "cool", after = "0" }, { to = "ice", after = "12h" }]

[[rule]]
name = "run"
move = { to = "cool", unread_for = "1h" }
"#;

/// One file of a small stock, so that versions share chunks. Its editions resemble one another, so
/// that they are stored as deltas.
pub(crate) fn stock(number: u64, edition: u64) -> Vec<u8> {
    let mut dice = SmallRng::seed_from_u64(number.min(ROUNDED));
    let length = if number < ROUNDED { 100 + number * 90 } else { 300 };
    let mut bytes: Vec<u8> = (0..length).map(|_| dice.random()).collect();
    bytes[40] = edition as u8;
    match number {
        ROUNDED => safetensors("BF16", bytes),
        MASTER => {
            safetensors("F32", bytes.chunks(2).flat_map(|half| [0, 0, half[0], half[1]]).collect())
        }
        _ => bytes,
    }
}

fn safetensors(dtype: &str, data: Vec<u8>) -> Vec<u8> {
    let header = format!(r#"{{"w":{{"dtype":"{dtype}","data_offsets":[0,{}]}}}}"#, data.len());
    [&header.len().to_le_bytes(), header.as_bytes(), &data].concat()
}
