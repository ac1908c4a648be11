//! Zip archives, alone (`torch.save`, `.npz`) or end to end (a `.distcp` shard).
//!
//! PyTorch writes zero sizes in the local headers, so everything comes from the directory at an
//! archive's end. The directory also says where its archive began, which is where the one before
//! it ends. General zip libraries read only the last archive of a file.

use super::zip_directory::{Archive, ZipMember, archive_ending_at};
use super::{Format, Outline, Parsed, Stop, TENSORS_MAX, Tensor, numpy, require, torch};
use crate::ReadAt;

pub(super) fn outline(file: &dyn ReadAt) -> Parsed<Outline> {
    let mut outline = Outline::new(Format::Zip, Vec::new());
    let mut end = file.size();
    while end > 0 {
        let Archive { body, members, .. } = archive_ending_at(file, end)?;
        let first_new = outline.tensors.len();
        outline.torch = torch::find_tensors(file, &members, &mut outline.tensors)?;
        for member in members.iter().filter(|member| member.name.ends_with(b".npy")) {
            match numpy::tensor(file, member.range(file)?) {
                Err(Stop::Malformed) => {}
                tensor => outline.tensors.push(tensor?),
            }
        }
        // Stable-Baselines3 keeps whole `torch.save` files in its archive.
        for member in members.iter().filter(|member| member.name.ends_with(b".pth")) {
            match saved_inside(file, member) {
                Err(Stop::Malformed) => {}
                tensors => outline.tensors.extend(tensors?),
            }
            require(outline.tensors.len() <= TENSORS_MAX)?;
        }
        require(outline.tensors.len() <= TENSORS_MAX)?;
        require(outline.tensors[first_new..].iter().all(|tensor| tensor.range.end <= end))?;
        if end < file.size() {
            (outline.format, outline.torch) = (Some(Format::ZipSeries), None);
        }
        end = body.start;
    }
    Ok(outline)
}

fn saved_inside(file: &dyn ReadAt, member: &ZipMember) -> Parsed<Vec<Tensor>> {
    let (range, mut tensors) = (member.range(file)?, Vec::new());
    let Archive { body, members, .. } = archive_ending_at(file, range.end)?;
    require(body.start == range.start)?;
    torch::find_tensors(file, &members, &mut tensors)?;
    require(tensors.iter().all(|tensor| tensor.range.end <= body.end)).map(|()| tensors)
}
