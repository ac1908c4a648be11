//! A `torch.save` archive: its pickle loses the optimizers' entries, and their storages go.

use std::collections::HashSet;
use std::io;

use super::{Recipe, Splice};
use crate::ReadAt;
use crate::container::zip_directory::{Archive, ZipMember, archive_ending_at};
use crate::container::{Parsed, Stop, read, require, sure};
use crate::pickle::{Editable, Id, Value};

/// PyTorch maps storages into memory, and starts each at a multiple of this.
const ALIGNMENT: u64 = 64;
/// How far below a key such as `optimizer` the optimizer itself may lie, in wrappers.
const WRAPPERS_MAX: usize = 3;
/// With this member, a reader may work out where each storage is instead of asking the directory.
const PROMISE_OF_ORDER: &[u8] = b"/.format_version";
const OPTIMIZER_KEYS: [&str; 2] = ["state", "param_groups"];
/// How far the name of a parameter is looked for.
const GROUPS_MAX: usize = 64;
const PARAMETERS_MAX: usize = 4096;
/// The version of zip that has 64-bit sizes.
const ZIP64: u64 = 45;

#[derive(Debug, PartialEq, Eq)]
pub enum StrippedTorch {
    /// The file is not a whole `torch.save` file that Tender can read.
    Unreadable,
    NoOptimizer,
    /// The saved object is itself an optimizer's state.
    OnlyOptimizer,
    Rewritten(Vec<Splice>),
}

impl StrippedTorch {
    pub fn of(file: &dyn ReadAt) -> io::Result<Self> {
        match strip(file) {
            Ok(stripped) => Ok(stripped),
            Err(Stop::Malformed) => Ok(Self::Unreadable),
            Err(Stop::Io(error)) => Err(error),
        }
    }
}

fn strip(file: &dyn ReadAt) -> Parsed<StrippedTorch> {
    let Archive { body, mut members, has_compressed } = archive_ending_at(file, file.size())?;
    require(body.start == 0 && !has_compressed)?;
    members.sort_by_key(|member| member.header_offset);
    let index = sure(members.iter().find(|member| member.name.ends_with(b"/data.pkl")))?;
    let bytes = read(file, index.range(file)?.start, index.size)?;
    let mut pickle = sure(Editable::parse(&bytes))?;
    if is_optimizer(&pickle, pickle.root()) {
        return Ok(StrippedTorch::OnlyOptimizer);
    }
    let entries = optimizer_entries(&pickle);
    if entries.is_empty() {
        return Ok(StrippedTorch::NoOptimizer);
    }
    entries.into_iter().for_each(|(mapping, key)| pickle.drop_entry(mapping, key));
    let written = sure(pickle.write())?;
    let key_of = |id: &Id| match pickle.pickle.get(id) {
        Value::Persistent(storage) => Some(match pickle.pickle.item(storage, 2) {
            Some(Value::Text(key)) => Ok(*key),
            _ => Err(Stop::Malformed),
        }),
        _ => None,
    };
    let storages = written.values.iter().filter_map(key_of).collect::<Parsed<HashSet<_>>>()?;

    let stem = &index.name[..index.name.len() - b"/data.pkl".len()];
    let stays = |member: &ZipMember| match member.name.strip_prefix(stem) {
        Some(b"/data.pkl" | PROMISE_OF_ORDER) => false,
        rest => rest
            .and_then(|rest| rest.strip_prefix(b"/data/"))
            .is_none_or(|key| storages.contains(key)),
    };
    let mut zip = Zip::default();
    zip.add(&index.name, written.bytes);
    let ends = members.iter().skip(1).map(|next| next.header_offset).chain([body.end]);
    for (member, end) in members.iter().zip(ends).filter(|(member, _)| stays(member)) {
        require(member.size <= end - member.header_offset)?;
        zip.keep(member, end);
    }
    Ok(StrippedTorch::Rewritten(zip.finish()))
}

/// Whether a mapping has an optimizer's two keys, with its state by number or by the names that its groups list.
fn has_optimizer(pickle: &Editable<'_>, id: Id) -> bool {
    let [Some(state), Some(groups)] = OPTIMIZER_KEYS.map(|key| pickle.value_of(id, key)) else {
        return false;
    };
    let mut named = pickle
        .pairs(state)
        .iter()
        .filter(|[key, _]| pickle.pickle.get(key).count().is_none())
        .take(1);
    let lists =
        pickle.parts(groups).take(GROUPS_MAX).filter_map(|group| pickle.value_of(group, "params"));
    let mut listed = lists
        .flat_map(|params| pickle.parts(params))
        .take(PARAMETERS_MAX)
        .filter_map(|name| pickle.text(name));
    named.all(|[key, _]| listed.any(|name| Some(name) == pickle.text(*key)))
}

/// Like `has_optimizer`, with nothing beside the two keys that could hold a tensor.
fn is_optimizer(pickle: &Editable<'_>, id: Id) -> bool {
    let is_own = |[key, value]: &[Id; 2]| {
        pickle.text(*key).is_some_and(|key| OPTIMIZER_KEYS.contains(&key))
            || pickle.parts(*value).next().is_none()
    };
    has_optimizer(pickle, id) && pickle.pairs(id).iter().all(is_own)
}

/// Each mapping and key whose value is an optimizer or part of one, a list of them, or a wrapper that is named as one.
fn optimizer_entries(pickle: &Editable<'_>) -> Vec<(Id, Id)> {
    let among =
        |test: &dyn Fn(Id) -> bool| HashSet::<Id>::from_iter(pickle.ids().filter(|id| test(*id)));
    let optimizers = among(&|id| is_optimizer(pickle, id));
    let lists = among(&|id| {
        let mut items = pickle.parts(id).peekable();
        pickle.is_sequence(id)
            && items.peek().is_some()
            && items.all(|item| optimizers.contains(&item))
    });
    let mut wrappers = among(&|id| has_optimizer(pickle, id));
    for _ in 0..WRAPPERS_MAX {
        wrappers.extend(among(&|id| pickle.parts(id).any(|part| wrappers.contains(&part))));
    }
    let (mut entries, mut unvisited, mut seen) = (Vec::new(), vec![pickle.root()], HashSet::new());
    while let Some(mapping) = unvisited.pop() {
        let is_mixed = has_optimizer(pickle, mapping);
        for &[key, value] in pickle.pairs(mapping) {
            let is_part =
                is_mixed && pickle.text(key).is_some_and(|key| OPTIMIZER_KEYS.contains(&key));
            let is_named = ["optimizer", "optimizers", "optimizer_state_dict", "optimizer_states"]
                .contains(&pickle.text(key).unwrap_or_default());
            if is_part
                || optimizers.contains(&value)
                || lists.contains(&value)
                || is_named && wrappers.contains(&value)
            {
                entries.push((mapping, key));
            } else if seen.insert(value) {
                unvisited.push(value);
            }
        }
    }
    entries
}

/// An archive being laid out.
#[derive(Default)]
struct Zip {
    recipe: Recipe,
    directory: Vec<u8>,
    count: u64,
}

/// Little-endian integers, each with its width.
fn fields(fields: &[(u64, usize)]) -> Vec<u8> {
    fields.iter().flat_map(|&(value, width)| value.to_le_bytes().into_iter().take(width)).collect()
}

impl Zip {
    /// Adds a new member. `bytes` are under 4 GiB, as all that is parsed is.
    fn add(&mut self, name: &[u8], bytes: Vec<u8>) {
        let (crc, size, offset) = (crc32fast::hash(&bytes), bytes.len() as u64, self.recipe.size);
        let header = fields(&[
            (ZIP64, 2),
            (0, 8),
            (crc.into(), 4),
            (size, 4),
            (size, 4),
            (name.len() as u64, 4),
        ]);
        self.recipe.add([b"PK\x03\x04", &header[..], name, &bytes].concat());
        self.list(
            &ZipMember {
                name: name.into(),
                header_offset: offset,
                size,
                flags: 0,
                crc,
                entry_offset: 0,
                is_aligned: false,
            },
            offset,
        );
    }

    /// Copies a member of the old archive. It keeps its header, and a gap before that keeps its
    /// alignment.
    fn keep(&mut self, member: &ZipMember, end: u64) {
        self.recipe.add(vec![
            0;
            (member.header_offset.wrapping_sub(self.recipe.size) % ALIGNMENT)
                as usize
        ]);
        let offset = self.recipe.keep(member.header_offset..end);
        self.list(member, offset);
    }

    /// Adds a member to the directory. Sizes and offsets always go in the 64-bit field.
    fn list(&mut self, ZipMember { name, size, flags, crc, .. }: &ZipMember, offset: u64) {
        let wide = fields(&[(1, 2), (24, 2), (*size, 8), (*size, 8), (offset, 8)]);
        let start = fields(&[
            (ZIP64, 2),
            (ZIP64, 2),
            ((*flags).into(), 2),
            (0, 6),
            ((*crc).into(), 4),
            (u64::MAX, 8),
        ]);
        let rest = fields(&[
            (name.len() as u64, 2),
            (wide.len() as u64, 2),
            (0, 6),
            (0, 4),
            (u64::MAX, 4),
        ]);
        self.directory.extend([b"PK\x01\x02", &start[..], &rest, name, &wide].concat());
        self.count += 1;
    }

    fn finish(mut self) -> Vec<Splice> {
        let (count, size, offset) = (self.count, self.directory.len() as u64, self.recipe.size);
        let end64 = fields(&[
            (44, 8),
            (ZIP64, 2),
            (ZIP64, 2),
            (0, 8),
            (count, 8),
            (count, 8),
            (size, 8),
            (offset, 8),
        ]);
        let locator = fields(&[(0, 4), (offset.saturating_add(size), 8), (1, 4)]);
        let [count, size, offset] =
            [count.min(0xffff), size.min(0xffff_ffff), offset.min(0xffff_ffff)];
        let end = fields(&[(0, 4), (count, 2), (count, 2), (size, 4), (offset, 4), (0, 2)]);
        let tail: [&[u8]; 7] =
            [&self.directory, b"PK\x06\x06", &end64, b"PK\x06\x07", &locator, b"PK\x05\x06", &end];
        self.recipe.add(tail.concat());
        self.recipe.splices
    }
}
