//! One listing as it is read, which may be in several files, and what only the whole of it shows.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use tender_storage::Provider;

use super::Dates;
use super::folders::{Folders, depth_of};
use super::formats::FIND;
use crate::source::Intake;
use crate::tree::FileRow;

const ROWS_PER_REPORT: u64 = 1 << 16;
/// The count at which `az storage blob list` stops unless it is told not to.
const AZURE_PAGE: u64 = 5000;

pub(super) struct ListingReader<'a, 'b> {
    pub(super) intake: &'a mut Intake<'b>,
    pub(super) provider: Option<Provider>,
    pub(super) bucket: Vec<u8>,
    pub(super) dates: Dates,
    pub(super) remarks: BTreeSet<&'static str>,
    pub(super) counts: Counts,
}

#[derive(Default)]
pub(super) struct Counts {
    /// The rows read, including those that were not files.
    pub(super) rows: u64,
    pub(super) files: u64,
    pub(super) bytes: u64,
    /// Whether the rows are a bucket's keys, of which one may be the start of another.
    pub(super) has_keys: bool,
    pub(super) has_rounded_sizes: bool,
    /// Whether `1G` is read as a thousand million bytes.
    pub(super) is_decimal: bool,
    /// Whether the lines are a size and a path, as those of `du` are.
    pub(super) may_be_du: bool,
    /// Whether the lines are a size, a space and a path, which `find` prints too.
    pub(super) is_spaced: bool,
    /// The unit of the sizes, if the title or a heading names one.
    pub(super) unit: Option<u64>,
    /// The row for `.` or `/`, by the path of its folder.
    top: Option<(&'static [u8], u64)>,
    /// The depth of the deepest row. A listing is recursive if it has something deeper than its
    /// shallowest folder.
    pub(super) depth: usize,
    shallowest_folder: Option<usize>,
    pub(super) has_links: bool,
    has_dates: bool,
    reported_bytes: u64,
}

impl ListingReader<'_, '_> {
    pub(super) fn of(
        label: &str,
        intake: &mut Intake<'_>,
        read: impl FnOnce(&mut ListingReader<'_, '_>) -> Result<()>,
    ) -> Result<Option<Provider>> {
        intake.builder.begin(Vec::new());
        let (dates, (provider, bucket, remarks, counts)) =
            (Dates::new(intake.hints.date_order), Default::default());
        let mut reading = ListingReader { intake, provider, bucket, dates, remarks, counts };
        read(&mut reading).and_then(|()| reading.finish()).with_context(|| label.to_owned())?;
        reading.intake.notes.extend(reading.remarks.iter().map(|text| format!("{label}: {text}")));
        Ok(reading.provider)
    }

    fn finish(&mut self) -> Result<()> {
        let Self { intake, provider, bucket, counts, .. } = self;
        let has_deeper = |depth: usize| {
            let mut folders = intake.builder.rows().map(|(folder, ..)| folder);
            counts.depth > depth || folders.any(|own| !own.is_empty() && depth_of(own) >= depth)
        };
        ensure!(
            counts.shallowest_folder.is_none_or(has_deeper),
            "it has folders without their contents; list again with --recursive, -R or -r"
        );
        if self.dates.were_misread()? {
            intake.builder.change_times(Dates::swap_day_and_month);
        }
        let folders = (!counts.has_keys).then(|| Folders::take(intake.builder, counts.top));
        if let Some(folders) = &folders {
            let unit = counts.unit.or(intake.hints.size_unit);
            counts.may_be_du |= counts.is_spaced && folders.grow_with_rows();
            let is_in_doubt =
                folders.are_in_blocks() || counts.may_be_du && !folders.are_in_bytes();
            ensure!(
                !is_in_doubt || unit.is_some() || counts.has_rounded_sizes,
                "it looks like the output of du, and does not show its unit; give --size-unit KiB for du's default, MiB for du -m or B for bytes, or list the files with {FIND}"
            );
            let is_scaled = unit > Some(1) || counts.has_rounded_sizes;
            ensure!(
                !counts.may_be_du || !is_scaled || folders.has_sums(),
                "its folders are not the sums of their rows, as with du -S or a coarse unit; list again with du -ab"
            );
            for (folder, size) in folders.unlisted(counts.has_rounded_sizes) {
                intake
                    .builder
                    .push(&[folder, b"*"].concat(), &FileRow { size, ..FileRow::default() })?;
            }
        }
        if let Some(root) = intake.builder.root().filter(|_| !bucket.is_empty()) {
            let scheme = if *provider == Some(Provider::Google) { "gs://" } else { "s3://" };
            *root = [scheme.as_bytes(), bucket, b"/"].concat();
        }
        let mut remark = |applies: bool, text| self.remarks.extend(applies.then_some(text));
        remark(
            provider.is_some(),
            "a listing does not show unfinished uploads, so the bill may be higher",
        );
        remark(counts.files == 0, "it lists nothing; check the path that it was made from");
        let lacks_dates = counts.files > 0 && !counts.has_dates;
        remark(lacks_dates, "it has no dates, so cold data cannot be found");
        let is_rounded = counts.has_rounded_sizes;
        remark(is_rounded, "its sizes are rounded; for exact ones, list again in bytes");
        remark(
            is_rounded && counts.may_be_du && !counts.is_decimal,
            "1G is read as 1 GiB, as du -h means it; for du --si, give --size-unit kB",
        );
        let only_folders = folders.filter(|folders| counts.may_be_du && folders.lack_files());
        remark(
            only_folders.is_some(),
            "it lists folders and not their files, so no waste can be found in them",
        );
        remark(
            only_folders.is_some_and(|folders| folders.has_rows()),
            "each folder is taken to include the ones inside it; if you gave du both a folder and one inside it, the total is too low, so list again with only the outer one",
        );
        let is_one_page = *provider == Some(Provider::Azure) && counts.rows == AZURE_PAGE;
        remark(is_one_page, "az stops at 5,000 blobs; list again with --num-results '*'");
        Ok(())
    }

    pub(super) fn note_folder(&mut self, path: &[u8]) {
        let (depth, counts) =
            (depth_of(path.strip_prefix(b"./").unwrap_or(path)), &mut self.counts);
        counts.depth = counts.depth.max(depth);
        counts.shallowest_folder = Some(counts.shallowest_folder.unwrap_or(depth).min(depth));
    }

    pub(super) fn push(&mut self, path: &[u8], row: &FileRow<'_>) -> Result<()> {
        let counts = &mut self.counts;
        if !counts.has_keys && matches!(path, b"." | b"" | b"/") {
            counts.top = Some((if path == b"/" { b"/" } else { b"" }, row.size));
            return Ok(());
        }
        if counts.files == 0 {
            self.provider = Provider::of_url(path).or(self.provider);
        }
        counts.has_links |= row.inode.is_some();
        counts.files += 1;
        counts.has_dates |= row.modified.is_some();
        counts.bytes = counts.bytes.saturating_add(row.size);
        if counts.rows.is_multiple_of(ROWS_PER_REPORT) {
            (self.intake.advance)(
                counts.bytes - std::mem::replace(&mut counts.reported_bytes, counts.bytes),
            );
        }
        self.intake.builder.push(path, row)
    }
}
