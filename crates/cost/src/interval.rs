//! How often to save, by Young (1974) and Daly (2006). Times are in seconds.

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Failures {
    /// The job's mean time between failures.
    pub between: f64,
    pub restart: f64,
}

impl Failures {
    /// A node's mean time between failures, at 6.5 failures in 1,000 node-days, as Meta reported
    /// for one of its A100 clusters (arXiv 2410.21680).
    pub(crate) const NODE_SECONDS: f64 = 1000.0 * 86_400.0 / 6.5;

    /// The time to compute between saves that each hold the job up for `stall`: Daly's higher-order estimate.
    pub fn best_interval(self, stall: f64) -> f64 {
        let x = stall / (2.0 * self.between);
        if x >= 1.0 {
            self.between
        } else {
            (2.0 * stall * self.between).sqrt() * (1.0 + x.sqrt() / 3.0 + x / 9.0) - stall
        }
    }

    /// What saves, restarts and lost work add to the useful time, as a share of it.
    pub fn overhead(self, stall: f64, interval: f64) -> f64 {
        self.between
            * (self.restart / self.between).exp()
            * ((interval + stall) / self.between).exp_m1()
            / interval
            - 1.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_and_overheads_match_the_published_formulas() {
        for (between, stall, expected) in [
            (11_135.08, 60.0, "1116.3 17.295 18.691"),
            (Failures::NODE_SECONDS / 8.0, 60.0, "14080.4 0.891 3.429"),
            (Failures::NODE_SECONDS / 8.0, 700.0, "47764.7 2.997 39.044"),
        ] {
            let failures = Failures { between, restart: 600.0 };
            let best = failures.best_interval(stall);
            let [at_best, at_half_hour] =
                [best, 1800.0].map(|interval| 100.0 * failures.overhead(stall, interval));
            assert_eq!(format!("{best:.1} {at_best:.3} {at_half_hour:.3}"), expected);
        }
        assert_eq!(Failures { between: 600.0, restart: 0.0 }.best_interval(1500.0), 600.0);
    }
}
