//! An inventory report's manifest: which files hold its rows, and how many rows there should be.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use csv::ByteRecord;
use serde_json::{Map, Value};
use tender_layouts::name_of;
use tender_storage::{Census, Provider};

use super::delimited::CsvLayout;
use super::reading::ListingReader;

pub(super) struct Manifest {
    provider: Provider,
    /// Each file's key, and its size if that is given.
    files: Vec<(String, Option<u64>)>,
    /// The layout of the files' columns. `None` if the files have headers.
    pub(super) table: Option<CsvLayout>,
    rows: Option<u64>,
}

/// Where the manifest is.
pub(super) enum Shelf<'a> {
    Folder(&'a Path),
    /// A bucket, with the manifest's key.
    Bucket(&'a Census, &'a str),
}

impl Manifest {
    pub(super) fn of(json: &Map<String, Value>) -> Result<Option<Self>> {
        let json = Value::Object(json.clone());
        let list = |list: &Value| list.as_array().cloned().unwrap_or_default().into_iter();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let count = |value: &Value| value.as_u64().or_else(|| value.as_str()?.parse().ok());
        let files =
            |key| list(&json["files"]).map(|own| (text(&own[key]), count(&own["size"]))).collect();
        if let Some(format) = json["fileFormat"].as_str() {
            let names = ByteRecord::from_iter(text(&json["fileSchema"]).split(',').map(str::trim));
            let table = format.eq_ignore_ascii_case("csv").then(|| CsvLayout::named(names, b','));
            ensure!(
                table.is_some() || format.eq_ignore_ascii_case("parquet"),
                "its files are {format}, which Tender does not read; have the inventory written as CSV or Parquet"
            );
            Ok(Some(Self { provider: Provider::S3, files: files("key"), table, rows: None }))
        } else if let Some(shards) = json["report_shards_file_names"].as_array() {
            let (named, wanted) = (shards.len() as u64, count(&json["shard_count"]));
            ensure!(
                wanted.unwrap_or(named) == named,
                "it names {named} of its {} shards",
                wanted.unwrap_or(0)
            );
            let config = |paths: [&str; 2]| {
                paths
                    .iter()
                    .find_map(|path| json["report_config"].pointer(path))
                    .unwrap_or(&Value::Null)
            };
            let names = config([
                "/object_metadata_report_options/metadata_fields",
                "/objectMetadataReportOptions/metadataFields",
            ]);
            let delimiter = text(config(["/csv_options/delimiter", "/csvOptions/delimiter"]));
            ensure!(
                delimiter.len() < 2,
                "its delimiter, {delimiter:?}, is not one plain character"
            );
            let (names, delimiter) = (
                ByteRecord::from_iter(list(names).map(|own| text(&own))),
                delimiter.bytes().next(),
            );
            let table =
                (!names.is_empty()).then(|| CsvLayout::named(names, delimiter.unwrap_or(b',')));
            let (files, rows) = (
                shards.iter().map(|shard| (text(shard), None)).collect(),
                count(&json["records_processed"]),
            );
            Ok(Some(Self { provider: Provider::Google, files, table, rows }))
        } else if json["ruleDefinition"].is_object() {
            let status = json["status"].as_str().unwrap_or("Succeeded");
            ensure!(
                status.eq_ignore_ascii_case("succeeded"),
                "its status is {status:?}, so it does not list everything; use a report that succeeded"
            );
            ensure!(
                !text(&json["ruleDefinition"]["objectType"]).eq_ignore_ascii_case("container"),
                "it lists containers; use a rule whose object type is blob"
            );
            let rows = count(&json["summary"]["objectCount"]);
            Ok(Some(Self { provider: Provider::Azure, files: files("blob"), table: None, rows }))
        } else {
            Ok(None)
        }
    }

    /// Reads only the files that the manifest names, since their folder also holds other days'
    /// reports.
    pub(super) fn read(
        &self,
        reading: &mut ListingReader<'_, '_>,
        shelf: &Shelf<'_>,
    ) -> Result<()> {
        reading.provider = Some(self.provider);
        for (key, size) in &self.files {
            let name = name_of(key);
            match *shelf {
                Shelf::Folder(folder) => {
                    let near = ["", "data", "../data"].map(|below| folder.join(below).join(name));
                    let whole =
                        folder.ancestors().map(|above| above.join(key.trim_start_matches('/')));
                    let path = near.into_iter().chain(whole).find(|path| path.is_file());
                    let Some(path) = path else {
                        bail!("it names {key}, which is not here; put that file beside it")
                    };
                    let file = File::open(&path).with_context(|| path.display().to_string())?;
                    // A file that was unpacked, or saved again, has another size.
                    let is_emptied =
                        file.metadata()?.len() == 0 && size.is_some_and(|size| size > 0);
                    ensure!(!is_emptied, "{} is empty; download it again", path.display());
                    reading.read_opened(file, Some(self))
                }
                Shelf::Bucket(census, own) => {
                    let beside = [own.strip_suffix(name_of(own)).unwrap_or(own), name].concat();
                    let key = if key.contains('/') { key } else { &beside };
                    reading.read_bytes(census.read(key, None)?, Some(self))
                }
            }
            .with_context(|| name.to_owned())?;
        }
        let (found, rows) = (reading.counts.rows, self.rows.unwrap_or(reading.counts.rows));
        ensure!(
            rows == found,
            "it counts {rows} objects, and its files have {found}; download them again"
        );
        Ok(())
    }
}
