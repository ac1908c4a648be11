//! The rows of a Parquet file, as text.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow};
use parquet::file::reader::{ChunkReader, FileReader, SerializedFileReader};
use parquet::record::Field as Cell;
use parquet::schema::types::Type;

pub(crate) const MAGIC: &[u8] = b"PAR1";

/// Reads each row of a Parquet file. `choose` gets the columns' names, and returns those to read
/// and what `take` needs to know of them.
pub(crate) fn read<C>(
    file: impl ChunkReader + 'static,
    choose: impl FnOnce(&[&str]) -> Result<(Vec<usize>, C)>,
    mut take: impl FnMut(&C, &[Vec<u8>]) -> Result<()>,
) -> Result<()> {
    let read = || {
        let reader =
            SerializedFileReader::new(file).context("its Parquet is damaged or cut short")?;
        let schema = reader.metadata().file_metadata().schema();
        let all = Vec::from_iter(schema.get_fields().iter().filter(|field| field.is_primitive()));
        let (used, columns) = choose(&Vec::from_iter(all.iter().map(|field| field.name())))?;
        let fields = used.iter().map(|at| all[*at].clone()).collect();
        let projection = Type::group_type_builder(schema.name()).with_fields(fields).build()?;
        let mut cells = vec![Vec::new(); all.len()];
        for (row, number) in reader.get_row_iter(Some(projection))?.zip(1u64..) {
            for ((_, cell), at) in row?.get_column_iter().zip(&used) {
                let text = &mut cells[*at];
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
            take(&columns, &cells).with_context(|| format!("row {number}"))?;
        }
        Ok(())
    };
    // The library panics on some damaged files.
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(anyhow!("its Parquet is damaged")))
}
