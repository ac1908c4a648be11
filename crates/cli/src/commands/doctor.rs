//! `tender doctor`: measure this machine, and check its pool.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, bail};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use tender_doctor::{CheckResult, Measures};
use tender_lifecycle::Terms;

use crate::context::Context;
use crate::terminal::{self, TextTable, units};

#[derive(clap::Args)]
pub(crate) struct Doctor {
    /// A folder on the disk that jobs write to
    #[arg(long, value_name = "DIR", default_value = ".")]
    dir: PathBuf,
    /// Write the figures as a file for `tender plan`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

impl Doctor {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        // Catch signals so that an interrupted probe is still removed. A second signal ends the
        // command at once.
        let stop = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, stop.clone())?;
            signal_hook::flag::register(signal, stop.clone())?;
        }
        let (mut doctor, location) = (tender_doctor::Doctor::new(&stop), context.location()?);
        doctor.measure_disk(&std::path::absolute(&self.dir)?);
        doctor.measure_codec();
        doctor.check_fuse();
        if let Some(pool) = doctor.check_store(&location, context.options_to_look()?) {
            match Terms::in_force(&pool) {
                Ok(terms) => terms.locations().for_each(|tier| doctor.check_rules(tier)),
                Err(cause) => doctor.record("settings", CheckResult::Failed, cause),
            }
        }
        if doctor.is_stopped() {
            bail!("interrupted");
        }
        if let Some(file) = &self.save {
            super::write_own(file, &as_plan_file(&doctor.measures))?;
            terminal::note(&format!("wrote {0}; to use it: tender plan {0} ...", file.display()));
        }
        if context.json {
            terminal::json(
                &json!({"pool": location.to_string(), "checks": doctor.checks, "measures": doctor.measures}),
            )?
        } else {
            terminal::print(&text(&doctor))?
        }
        match doctor.checks.iter().filter(|check| check.status == CheckResult::Failed).count() {
            0 => Ok(()),
            failed => bail!("{} failed", units::count(failed, "check")),
        }
    }
}

fn text(doctor: &tender_doctor::Doctor<'_>) -> String {
    let mut checks = TextTable::new(["CHECK", "STATUS", ""]);
    for check in &doctor.checks {
        let status = ["ok", "unknown", "warning", "FAILED"][check.status as usize];
        checks.row([check.check.replace('_', " "), status.into(), check.message.clone()]);
    }
    let (measures, mut figures) =
        (&doctor.measures, TextTable::new(["MEASURED", ">WRITE", ">READ", ""]));
    let latency = measures
        .pool_latency_seconds
        .map(|seconds| format!("{:.2} ms for a request", seconds * 1000.0));
    for (name, rates, remark) in [
        (
            "disk",
            [measures.disk_write, measures.disk_read],
            measures.disk_free_bytes.map(|free| units::bytes(free) + " free"),
        ),
        ("codec", [measures.encode, measures.decode], Some("bf16, on every core".into())),
        ("pool", [measures.pool_write, measures.pool_read], latency),
    ] {
        let [write, read] = rates.map(|rate| rate.map_or("-".into(), units::rate));
        figures.row([name.into(), write, read, remark.unwrap_or_default()]);
    }
    format!("{checks}\n{figures}")
}

fn as_plan_file(measures: &Measures) -> String {
    let rate = |rate: Option<f64>| rate.map(units::rate);
    let to_pool = rate(measures.pool_write.into_iter().chain(measures.pool_read).reduce(f64::min));
    let lines = [
        ("node.disk", measures.disk_free_bytes.map(units::bytes)),
        ("node.write", rate(measures.disk_write)),
        ("node.read", rate(measures.disk_read)),
        ("node.encode", rate(measures.encode)),
        ("network.storage", to_pool.clone()),
        ("option.bucket.rate", to_pool.filter(|_| measures.pool_read.is_some())),
        (
            "tier.home.latency",
            measures.pool_latency_seconds.map(|seconds| format!("{seconds:.6} s")),
        ),
    ];
    let lines =
        lines.into_iter().filter_map(|(key, value)| Some(format!("{key} = \"{}\"\n", value?)));
    format!(
        "# Measured by `tender doctor` on {}.\n{}",
        units::date(jiff::Timestamp::now()),
        String::from_iter(lines)
    )
}
