//! Writing a pickle again with some entries left out and some numbers changed.
//!
//! Each value is made by the very opcode that made it before, so nothing needs to be understood.

use std::collections::{HashMap, HashSet};

use super::{Id, Machine, Pickle, Value};

/// The limit on nesting. Python's own pickler gives up near 1,000, and checkpoints nest about ten
/// deep.
const DEPTH_MAX: usize = 200;

const MARK: u8 = b'(';
const BUILD: u8 = b'b';
const SETITEM: u8 = b's';
const SETITEMS: u8 = b'u';
/// The opcodes that take all that is above the last mark.
const MARKED: [u8; 6] = [b't', b'l', 0x91, b'e', 0x90, SETITEMS];

#[derive(Default)]
pub(super) struct Making<'a> {
    /// The opcode and its argument.
    code: &'a [u8],
    operands: Vec<Id>,
    /// The opcodes that filled the value afterwards, with their operands.
    fillings: Vec<(u8, Vec<Id>)>,
    is_memoized: bool,
}

impl<'a> Machine<'a> {
    /// Runs an opcode, and records how it made its value. `before` is the input from the opcode on.
    pub(super) fn step_and_record(&mut self, opcode: u8, before: &'a [u8]) -> Option<()> {
        let first = match opcode {
            _ if MARKED.contains(&opcode) => *self.marks.last()?,
            0x85 | b'Q' | b'a' | BUILD => self.stack.len().checked_sub(1)?,
            0x86 | 0x93 | b'R' | 0x81 | SETITEM => self.stack.len().checked_sub(2)?,
            0x87 | 0x92 => self.stack.len().checked_sub(3)?,
            // POP, POP_MARK and DUP serve only cycles through tuples.
            b'0' | b'1' | b'2' => return None,
            _ => self.stack.len(),
        };
        let operands = self.stack.get(first..)?.to_vec();
        self.step(opcode)?;
        let (makings, top) = (self.makings.as_mut()?, self.stack.last().map(|id| id.0 as usize));
        match opcode {
            _ if makings.len() < self.values.len() => {
                let code = &before[..before.len() - self.input.0.len()];
                makings.push(Making { code, operands, ..Making::default() });
            }
            b'a' | b'e' | 0x90 | BUILD | SETITEM | SETITEMS => {
                makings[top?].fillings.push((opcode, operands))
            }
            b'q' | b'r' | 0x94 => makings[top?].is_memoized = true,
            _ => {}
        }
        Some(())
    }
}

pub(crate) struct Editable<'a> {
    pub(crate) pickle: Pickle<'a>,
    makings: Vec<Making<'a>>,
    /// The opcode that names the protocol.
    protocol: &'a [u8],
    /// The entries to leave out, each as a mapping and one of its keys.
    dropped: HashSet<(Id, Id)>,
    numbers: HashMap<Id, u64>,
}

/// A pickle, and the values that are in it.
#[derive(Default)]
pub(crate) struct EditedPickle {
    pub(crate) bytes: Vec<u8>,
    pub(crate) values: Vec<Id>,
    memo: HashMap<Id, u32>,
}

impl<'a> Editable<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let protocol = bytes.get(..2).filter(|start| start[0] == 0x80)?;
        let (pickle, makings) = Pickle::run(bytes, Some(Vec::new()), super::OPCODES_MAX)?;
        Some(Self { pickle, makings, protocol, dropped: HashSet::new(), numbers: HashMap::new() })
    }

    pub(crate) fn root(&self) -> Id {
        self.pickle.root
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = Id> + use<> {
        (0..self.makings.len() as u32).map(Id)
    }

    pub(crate) fn text(&self, id: Id) -> Option<&'a str> {
        let Value::Text(text) = self.pickle.get(&id) else { return None };
        str::from_utf8(text).ok()
    }

    /// The keys and values of a mapping. Anything else has none.
    pub(crate) fn pairs(&self, id: Id) -> &[[Id; 2]] {
        match self.pickle.get(&id) {
            Value::Object { entries, .. } => entries.as_chunks().0,
            _ => &[],
        }
    }

    pub(crate) fn value_of(&self, mapping: Id, key: &str) -> Option<Id> {
        self.pairs(mapping)
            .iter()
            .find(|[own, _]| self.text(*own) == Some(key))
            .map(|[_, value]| *value)
    }

    /// An attribute of an instance.
    pub(crate) fn attribute(&self, instance: Id, name: &str) -> Option<Id> {
        let fillings = &self.makings[instance.0 as usize].fillings;
        let (_, state) = fillings.iter().find(|(opcode, _)| *opcode == BUILD)?;
        self.value_of(*state.first()?, name)
    }

    /// All that a value is directly made of.
    pub(crate) fn parts(&self, id: Id) -> impl Iterator<Item = Id> {
        let Making { operands, fillings, .. } = &self.makings[id.0 as usize];
        operands.iter().chain(fillings.iter().flat_map(|(_, operands)| operands)).copied()
    }

    /// Whether a value is a list or a tuple.
    pub(crate) fn is_sequence(&self, id: Id) -> bool {
        matches!(self.makings[id.0 as usize].code, [b']' | b't' | 0x85..=0x87])
    }

    pub(crate) fn drop_entry(&mut self, mapping: Id, key: Id) {
        self.dropped.insert((mapping, key));
    }

    pub(crate) fn set_number(&mut self, id: Id, number: u64) {
        self.numbers.insert(id, number);
    }

    /// Writes the edited pickle. `None` if it nests too deep.
    pub(crate) fn write(&self) -> Option<EditedPickle> {
        let mut out = EditedPickle { bytes: self.protocol.into(), ..EditedPickle::default() };
        self.write_value(self.root(), &mut out, 0)?;
        out.bytes.push(b'.');
        Some(out)
    }

    fn write_value(&self, id: Id, out: &mut EditedPickle, depth: usize) -> Option<()> {
        if let Some(&index) = out.memo.get(&id) {
            write_index(&mut out.bytes, [b'h', b'j'], index); // BINGET, LONG_BINGET
            return Some(());
        }
        if let Some(number) = self.numbers.get(&id) {
            out.bytes.extend([0x8a, 8]); // LONG1
            out.bytes.extend(i64::try_from(*number).ok()?.to_le_bytes());
            return Some(());
        }
        let Making { code, operands, fillings, is_memoized } = &self.makings[id.0 as usize];
        let apply = |code: &[u8], operands: &[Id], out: &mut EditedPickle| {
            out.bytes.extend(MARKED.contains(&code[0]).then_some(MARK));
            let depth = Some(depth + 1).filter(|depth| *depth <= DEPTH_MAX)?;
            operands.iter().try_for_each(|operand| self.write_value(*operand, out, depth))?;
            out.bytes.extend(code);
            Some(())
        };
        apply(code, operands, out)?;
        out.values.push(id);
        if *is_memoized {
            let index = out.memo.len() as u32;
            if out.memo.insert(id, index).is_some() {
                return None;
            }
            write_index(&mut out.bytes, [b'q', b'r'], index); // BINPUT, LONG_BINPUT
        }
        for (opcode, operands) in fillings {
            let stays = |[key, _]: &&[Id; 2]| !self.dropped.contains(&(id, *key));
            let kept: Vec<_> = match *opcode {
                SETITEM | SETITEMS => {
                    operands.as_chunks().0.iter().filter(stays).flatten().copied().collect()
                }
                _ => operands.clone(),
            };
            if !kept.is_empty() {
                apply(&[*opcode], &kept, out)?;
            }
        }
        Some(())
    }
}

fn write_index(out: &mut Vec<u8>, [short, long]: [u8; 2], index: u32) {
    match u8::try_from(index) {
        Ok(index) => out.extend([short, index]),
        Err(_) => out.extend([long].into_iter().chain(index.to_le_bytes())),
    }
}
