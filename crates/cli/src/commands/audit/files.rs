//! The files that an audit writes for the user to act on.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};
use tender_audit::{GivenSource, Waste};
use tender_client::read_text;
use tender_policy::parse_age;
use tender_pool::PathContext;
use tender_storage::{Expiry, Location, Provider};

use super::{Audit, AuditResult, Usage, wording};
use crate::terminal::{self, for_shell, pretty, units, with_path};

const FOR_A_BUCKET: &str =
    "--lifecycle needs one bucket's URL as PATH, since its rules are for one prefix of one bucket";

pub(super) fn days(text: &str) -> Result<u32, String> {
    let seconds = parse_age(text).map_err(|error| error.0)?.as_secs();
    let days =
        u32::try_from(seconds / 86_400).ok().filter(|days| *days > 0 && seconds % 86_400 == 0);
    days.ok_or_else(|| "a lifecycle rule counts whole days; write one such as 7d".into())
}

fn write_paths(file: &Path, paths: &[Vec<u8>], remark: &str) -> Result<()> {
    let bytes = if file.extension().is_some_and(|end| end.eq_ignore_ascii_case("json")) {
        pretty(&Value::from_iter(paths.iter().map(|path| with_path(json!({}), "path", path))))?
            .into_bytes()
    } else {
        paths.iter().flat_map(|path| path.iter().copied().chain([0])).collect()
    };
    std::fs::write(file, bytes).at(file)?;
    terminal::note(&format!(
        "wrote {} to {}; {remark}",
        units::count(paths.len(), "path"),
        file.display()
    ));
    Ok(())
}

impl Audit {
    /// Checks the output files before the listing starts, since that may take minutes.
    pub(super) fn check_files(&self, places: &[GivenSource]) -> Result<()> {
        let is_bucket = |place: &GivenSource| matches!(place.location, Some(Location::Bucket(_)));
        if self.lifecycle.is_some() && (places.len() > 1 || !places.iter().all(is_bucket)) {
            return Err(Usage(FOR_A_BUCKET.into()).into());
        }
        if self.export.is_some() && self.export == self.export_cold {
            return Err(Usage("--export and --export-cold need a file each".into()).into());
        }
        for file in self.export.iter().chain(&self.export_cold).chain(&self.lifecycle) {
            if file == "-" {
                return Err(Usage(
                    "the report goes to standard output; give a file's name in place of -".into(),
                )
                .into());
            } else if self.scope.has_source(file) {
                return Err(Usage(format!(
                    "{} is being audited; write to another file",
                    file.display()
                ))
                .into());
            }
            let folder = file.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
            folder.metadata().at(folder)?;
        }
        Ok(())
    }

    pub(super) fn write_files(&self, report: &AuditResult<'_>) -> Result<()> {
        if let Some(file) = &self.export_cold {
            write_paths(file, &report.findings.paths_to_move(report.survey), "nothing was moved")?;
        }
        if let Some(file) = &self.export {
            let wastes = if self.only.is_empty() { &wording::EXPORTED[..] } else { &self.only };
            let paths = report.findings.paths_to_delete(report.survey, wastes);
            write_paths(file, &paths, "nothing was deleted")?;
            let found =
                report.findings.found.iter().filter(|finding| wastes.contains(&finding.waste));
            let held = found
                .flat_map(|finding| &finding.entries)
                .filter(|entry| entry.to_delete.is_empty())
                .count();
            if held > 0 {
                let copies = if wastes.contains(&Waste::Duplicates) {
                    "; a copy must be confirmed (--confirm), and a whole model or dataset"
                } else {
                    ""
                };
                terminal::note(&format!(
                    "left out {} that deleting alone would not safely settle{copies}",
                    units::count(held, "item")
                ));
            }
            let is_url = |path: &Vec<u8>| path.windows(3).take(8).any(|three| three == b"://");
            if paths.iter().any(is_url) && !paths.iter().all(is_url) {
                terminal::warn(
                    "the list has both files and objects; audit each source by itself for a list that one command can delete",
                );
            }
        }
        self.lifecycle.as_ref().map_or(Ok(()), |file| self.write_rules(report, file))
    }

    fn write_rules(&self, report: &AuditResult<'_>, file: &Path) -> Result<()> {
        let source = &report.survey.sources[0];
        let (Some(provider), Some(Location::Bucket(url))) = (
            source.provider,
            source.location.as_ref().filter(|_| source.format == tender_audit::SourceKind::Bucket),
        ) else {
            bail!(FOR_A_BUCKET);
        };
        let existing = match &self.existing {
            Some(path) if path == "none" => Value::Null,
            Some(path) => serde_json::from_str(&read_text(path)?)
                .with_context(|| format!("{} is not JSON", path.display()))?,
            None => {
                let advice = "writing rules replaces all that are there, so give them with --existing FILE, or say --existing none";
                source
                    .lifecycle()
                    .context(advice)?
                    .ok_or_else(|| anyhow!("Azure's rules belong to the account, and {advice}"))?
            }
        };
        let prefix = if provider == Provider::Azure {
            format!("{}/{}", url.bucket, url.prefix)
        } else {
            url.prefix.clone()
        };
        let rules = Expiry { prefix: &prefix, days: self.expire_after }
            .merged(provider, existing)
            .map_err(|cause| anyhow!(cause))?;
        std::fs::write(file, pretty(&rules)?).at(file)?;
        let (bucket, path) = (for_shell(&url.bucket), for_shell(&file.to_string_lossy()));
        let endpoint =
            url.endpoint.as_ref().map(|own| format!(" --endpoint-url {}", for_shell(own.as_str())));
        let endpoint = endpoint.unwrap_or_default();
        let command = match provider {
            Provider::S3 | Provider::Tencent => format!(
                "aws s3api put-bucket-lifecycle-configuration{endpoint} --bucket {bucket} --lifecycle-configuration file://{path}"
            ),
            Provider::Google => {
                format!("gcloud storage buckets update gs://{bucket} --lifecycle-file={path}")
            }
            Provider::Azure => format!(
                "az storage account management-policy create --account-name ACCOUNT --resource-group GROUP --policy @{path}"
            ),
        };
        terminal::note(&format!("wrote {}; to apply it: {command}", file.display()));
        Ok(())
    }
}
