//! An inventory's Parquet file, of which only the columns that are used are read.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow};
use parquet::file::reader::{ChunkReader, FileReader, SerializedFileReader};
use parquet::record::Field as Cell;
use parquet::schema::types::Type;

use super::Reading;
use super::columns::Columns;

pub(super) fn read(reading: &mut Reading<'_, '_>, file: impl ChunkReader + 'static) -> Result<()> {
    // The library panics on some damaged files.
    let read = catch_unwind(AssertUnwindSafe(|| read_rows(reading, file)));
    read.unwrap_or_else(|_| Err(anyhow!("its Parquet is damaged")))
}

fn read_rows(reading: &mut Reading<'_, '_>, file: impl ChunkReader + 'static) -> Result<()> {
    let reader = SerializedFileReader::new(file).context("its Parquet is damaged or cut short")?;
    let schema = reader.metadata().file_metadata().schema();
    let all = Vec::from_iter(schema.get_fields().iter().filter(|field| field.is_primitive()));
    let named = Columns::named(all.iter().map(|field| field.name()));
    named.check()?;
    let used = Vec::from_iter(named.used().map(|at| all[at].clone()));
    let mut columns = Columns::named(used.iter().map(|field| field.name()));
    columns.provider = named.provider;
    let mut cells = vec![Vec::new(); used.len()];
    let projection = Type::group_type_builder(schema.name()).with_fields(used).build()?;
    for (row, number) in reader.get_row_iter(Some(projection))?.zip(1u64..) {
        for ((_, cell), text) in row?.get_column_iter().zip(&mut cells) {
            text.clear();
            match cell {
                Cell::Null => {}
                Cell::Str(value) => text.extend_from_slice(value.as_bytes()),
                Cell::Bytes(value) => text.extend_from_slice(value.data()),
                Cell::TimestampMillis(millis) => write!(text, "{}", millis / 1000)?,
                Cell::TimestampMicros(micros) => write!(text, "{}", micros / 1_000_000)?,
                other => write!(text, "{other}")?,
            }
        }
        columns.take(reading, |at| &cells[at]).with_context(|| format!("row {number}"))?;
    }
    Ok(())
}
