//! When a delta is worth storing. A pool chooses by these, and an audit's estimate foresees that.

/// A cost at which a search for a base can stop, since unrelated tensors cost 0.65 or more.
pub const CLEAR_COST: f32 = 0.45;
/// What being at the same place in the same file is worth, against the noise of a sample.
pub const SAME_PLACE_BONUS: f32 = 0.08;
/// The most that a master may cost against its rounding. A master differs from its bf16 rounding in
/// 16 bits of 32, and a sample adds a bit or two.
pub const ROUNDING_COST_MAX: f32 = 0.57;

/// The most that a delta may take in place of a plain frame.
pub fn delta_bytes_max(plain: usize) -> usize {
    plain * 97 / 100
}

/// The most that a delta on an old base may take, given the size of one on the last version.
/// Halfway from that to a plain frame, a new base repays itself in a few versions.
pub fn stale_bytes_max(plain: usize, fresh: Option<usize>) -> usize {
    fresh.map_or(usize::MAX, |fresh| (plain + fresh) / 2)
}

/// How much more than its chunk's size a difference may cost a cold read, if the chunks before it
/// have spared that much. bf16 then still saves as much as it overdraws.
pub fn overdraft(chunk_bytes: usize) -> usize {
    chunk_bytes / 6
}
