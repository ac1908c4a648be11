//! Which nodes' files at one path are from the same save.
//!
//! A path does not say, since a step may be saved twice, and shards from two saves load without
//! an error. Counting saves does not either, since a node may miss one. But ranks begin a save
//! together, so the files of one save began nearer to each other than to any other save's.

/// One node's view of a save.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sighted {
    /// When the save began, in nanoseconds, by node 0's clock.
    pub(super) began: i128,
    pub(super) node: u32,
    /// The time since that node's last save to the path, if it has seen one.
    pub(super) gap: Option<i128>,
    /// How wrong `began` may be.
    pub(super) error: i128,
}

/// Sorts the nodes' views into saves, oldest first. Where it cannot be sure, it keeps them apart.
pub(super) fn pair(mut sighted: Vec<Sighted>) -> Vec<Vec<Sighted>> {
    sighted.sort();
    sighted.dedup();
    let reach =
        sighted.iter().filter_map(|sighted| sighted.gap).min().map_or(i128::MAX, |gap| gap / 2);
    let mut saves = Vec::<Vec<Sighted>>::new();
    for next in sighted {
        let fits = |other: &Sighted| {
            other.node != next.node
                && next.began - other.began + next.error.max(other.error) < reach
        };
        match saves.last_mut().filter(|save| save.iter().all(fits)) {
            Some(save) => save.push(next),
            None => saves.push(vec![next]),
        }
    }
    saves
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paired(sighted: &[(u32, i128, Option<i128>)], error: i128) -> Vec<Vec<i128>> {
        let sighted = sighted.iter().map(|&(node, began, gap)| Sighted { began, node, gap, error });
        pair(sighted.collect())
            .iter()
            .map(|save| save.iter().map(|sighted| sighted.began).collect())
            .collect()
    }

    #[test]
    fn a_path_that_is_saved_once_needs_no_clock() {
        assert_eq!(paired(&[(0, 0, None), (1, 9000, None)], 0), [[0, 9000]]);
    }

    #[test]
    fn a_second_save_is_not_joined_with_a_first() {
        assert_eq!(paired(&[(0, 100, Some(100)), (1, 3, None)], 0), [[3], [100]]);
        assert_eq!(
            paired(&[(0, 0, None), (0, 100, Some(100)), (1, 3, None), (1, 98, Some(95))], 0),
            [[0, 3], [98, 100]]
        );
    }

    #[test]
    fn a_node_that_missed_a_save_is_paired_by_time() {
        assert_eq!(
            paired(&[(0, 200, Some(200)), (1, 101, Some(100)), (1, 201, Some(100))], 0),
            [vec![101], vec![200, 201]]
        );
    }

    #[test]
    fn saves_closer_than_the_clocks_error_are_never_joined() {
        assert_eq!(paired(&[(0, 100, Some(100)), (1, 101, Some(100))], 50), [[100], [101]]);
    }
}
