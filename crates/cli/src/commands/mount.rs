//! `tender mount`: show a version as a folder.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde_json::json;
use signal_hook::iterator::Signals;
use tender_client::Pin;
use tender_mount::{MountPoint, Occupant};
use tender_pool::Ref;

use crate::context::Context;
use crate::terminal::{self, say, units};

const LOOK_EVERY: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[command(after_help = "It runs until it is interrupted, or DIR is unmounted.")]
pub(crate) struct Mount {
    #[arg(value_name = "REF", help = super::REF_HELP)]
    reference: Ref,
    /// An empty folder, made if it is missing
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Where files that are written in DIR really go [default: a folder in the cache]
    #[arg(long, value_name = "DIR")]
    overlay: Option<PathBuf>,
}

impl Mount {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open_to_read()?;
        let version = pool.state().resolve(&self.reference)?;
        let (site, folder) =
            (MountPoint::prepare(&pool, &version, &self.folder)?, self.folder.display());
        match site.occupant()? {
            Occupant::Nothing => {}
            Occupant::Files => bail!("{folder} is not empty; choose an empty folder"),
            Occupant::Same => bail!("{version} is mounted at {folder} already"),
            Occupant::Other => bail!("another version is mounted at {folder}; unmount that first"),
        }
        let feed =
            tender_client::reading(&pool, &version, true, || Ok(pool.feed(version.clone())?))?;
        let heeded =
            tender_run::PASSED_ON.into_iter().filter(|signal| !tender_run::is_ignored(signal));
        let mut signals = Signals::new(heeded)?;
        let mount = site.mount(feed, self.overlay.as_deref())?.map_err(|cause| {
            anyhow!(
                "FUSE does not work here ({cause}); `tender get` and `tender run --data` need none"
            )
        })?;
        drop(site);
        let pin = Pin::new(pool.clone(), version.clone(), format!("mount {version}"));
        let (files, bytes) = (units::count(version.files, "file"), units::bytes(version.bytes));
        terminal::note(&format!(
            "mounted {version} at {folder}: {files}, {bytes}; Ctrl-C unmounts it"
        ));
        let mut is_told = false;
        while !mount.has_ended() {
            if signals.pending().next().is_some() {
                if mount.unmount_unless_shared() || std::mem::replace(&mut is_told, true) {
                    break;
                }
                terminal::note(
                    "a job is reading it, so it stays until that ends; Ctrl-C again unmounts it now",
                );
            } else if is_told && mount.unmount_unless_shared() {
                break;
            }
            std::thread::sleep(LOOK_EVERY);
        }
        mount.unmount();
        drop(pin);
        pool.record_use(&version);
        let (read, traffic) = (mount.bytes_read(), pool.traffic());
        let fetched = traffic.zone_bytes() + traffic.pool_bytes();
        let overlay = mount.overlay();
        if context.json {
            let reference = version.to_string();
            let overlay = overlay.map(|overlay| overlay.to_string_lossy());
            return terminal::json(
                &json!({"ref": reference, "read_bytes": read, "fetched_bytes": fetched, "overlay": overlay}),
            );
        }
        overlay.inspect(|overlay| {
            terminal::note(&format!("what was written there is in {}", overlay.display()))
        });
        say!("unmounted {version}: read {}, fetching {}", units::bytes(read), units::bytes(fetched))
    }
}
