//! Wording that the messages of several crates share.

/// Lists the first few items, as in `a, b, c and 4 more`.
pub fn first_few(shown: usize, all: impl IntoIterator<Item: ToString>) -> String {
    let mut all = all.into_iter();
    let first = Vec::from_iter(all.by_ref().take(shown).map(|one| one.to_string())).join(", ");
    match all.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
