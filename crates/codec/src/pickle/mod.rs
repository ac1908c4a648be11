//! Reading a pickle as inert data.
//!
//! The opcodes that would import, call or build something only record that they were asked to.
//! Values refer to one another by index, so cycles and deep nesting need no recursion. The pickle
//! crates refuse the persistent ids in which PyTorch keeps its storages.

mod edit;
mod node;

pub(crate) use edit::Editable;
use edit::Making;
pub use node::PickleNode;

use crate::wire::WireReader;

/// The limit on opcodes. A tensor takes about 20, so this reads 100,000 tensors, in under 200 MiB.
const OPCODES_MAX: usize = 2_500_000;
/// The limit on opcodes for a pickle that someone has asked to have read. The index of a
/// distributed checkpoint takes about 20 values and 1.5 kB for each piece of a tensor, so this
/// reads 500,000 pieces in 750 MB.
const ASKED_OPCODES_MAX: usize = 56_000_000;
const VALUES_MAX: usize = 11_500_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Id(u32);

#[derive(Debug)]
pub(crate) enum Value<'a> {
    Int(i64),
    Float(f64),
    Bool(bool),
    Text(&'a [u8]),
    /// A string of at most 255 bytes. A longer one is `Other`.
    Bytes(&'a [u8]),
    /// A name in some module.
    Global(&'a [u8]),
    Tuple(Vec<Id>),
    List(Vec<Id>),
    /// A dict, or the result of a call. `entries` alternates keys and values.
    Object {
        /// What was called, and with what.
        call: Option<[Id; 2]>,
        /// What an instance was given afterwards.
        state: Option<Id>,
        entries: Vec<Id>,
    },
    Persistent(Id),
    /// Anything that the codec has no use for.
    Other,
}

impl Value<'_> {
    pub(crate) fn count(&self) -> Option<u64> {
        if let Self::Int(count) = self { u64::try_from(*count).ok() } else { None }
    }
}

pub struct Pickle<'a> {
    values: Vec<Value<'a>>,
    root: Id,
}

impl<'a> Pickle<'a> {
    /// Reads protocols 2 to 5.
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        Self::run(bytes, None, OPCODES_MAX).map(|(pickle, _)| pickle)
    }

    /// Like `parse`, with room for a much larger pickle.
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        Self::run(bytes, None, ASKED_OPCODES_MAX).map(|(pickle, _)| pickle)
    }

    /// Runs a pickle's opcodes. With `makings`, it also returns how each value was made.
    fn run(
        bytes: &'a [u8],
        makings: Option<Vec<Making<'a>>>,
        opcodes: usize,
    ) -> Option<(Self, Vec<Making<'a>>)> {
        let mut machine = Machine {
            input: WireReader(bytes),
            // Growing would hold a large list twice. Room that is never used is never touched.
            values: Vec::with_capacity((bytes.len() / 4).min(opcodes).min(VALUES_MAX)),
            stack: vec![],
            marks: vec![],
            memo: vec![],
            small: [None; 256],
            makings,
        };
        for _ in 0..opcodes {
            let before = machine.input.0;
            match machine.input.byte()? {
                b'.' => {
                    let pickle = Self { root: machine.stack.pop()?, values: machine.values };
                    return Some((pickle, machine.makings.unwrap_or_default()));
                }
                opcode if machine.makings.is_some() => machine.step_and_record(opcode, before)?,
                opcode => machine.step(opcode)?,
            }
        }
        None
    }

    /// Every value, each after those that it was made from.
    pub(crate) fn values(&self) -> impl Iterator<Item = &Value<'a>> {
        self.values.iter()
    }

    pub(crate) fn item(&self, tuple: &Id, index: usize) -> Option<&Value<'a>> {
        let Value::Tuple(items) = self.get(tuple) else { return None };
        items.get(index).map(|id| self.get(id))
    }

    pub(crate) fn root(&self) -> &Value<'a> {
        self.get(&self.root)
    }

    /// The keys and values of a mapping. Anything else has none.
    pub(crate) fn entries<'s>(
        &'s self,
        of: &'s Value<'a>,
    ) -> impl Iterator<Item = (&'s Value<'a>, &'s Value<'a>)> {
        let entries = if let Value::Object { entries, .. } = of { &entries[..] } else { &[] };
        entries.as_chunks().0.iter().map(|[key, value]| (self.get(key), self.get(value)))
    }

    /// What a mapping has under a text key.
    pub(crate) fn field<'s>(&'s self, of: &'s Value<'a>, name: &str) -> Option<&'s Value<'a>> {
        let is_it = |key: &Value<'_>| matches!(key, Value::Text(key) if *key == name.as_bytes());
        self.entries(of).find(|(key, _)| is_it(key)).map(|(_, value)| value)
    }

    pub(crate) fn get(&self, id: &Id) -> &Value<'a> {
        &self.values[id.0 as usize]
    }
}

struct Machine<'a> {
    input: WireReader<'a>,
    values: Vec<Value<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: Vec<Id>,
    /// The numbers below 256 are each kept once, unless one of them may be changed.
    small: [Option<Id>; 256],
    /// How each value was made, if the pickle is to be written again.
    makings: Option<Vec<Making<'a>>>,
}

impl<'a> Machine<'a> {
    /// Runs one opcode. The names beside the opcodes are those of Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Option<()> {
        let next = Id(self.values.len() as u32);
        let value = match opcode {
            _ if self.values.len() >= VALUES_MAX => return None,
            b'K' if self.makings.is_none() => {
                let number = self.input.byte()?;
                let id = *self.small[usize::from(number)].get_or_insert(next);
                if id != next {
                    self.stack.push(id);
                    return Some(());
                }
                Value::Int(number.into())
            }
            b'K' => Value::Int(self.input.fixed(1)? as i64), // BININT1
            b'M' => Value::Int(self.input.fixed(2)? as i64), // BININT2
            b'J' => Value::Int((self.input.fixed(4)? as i32).into()), // BININT
            0x8a => long(self.counted(1)?),                  // LONG1
            0x8c | b'U' => Value::Text(self.counted(1)?),    // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => Value::Text(self.counted(4)?),    // BINUNICODE, BINSTRING
            b'C' => Value::Bytes(self.counted(1)?),          // SHORT_BINBYTES
            b'B' | 0x8b => self.counted(4).and(Some(Value::Other))?, // BINBYTES, LONG4
            0x8d | 0x8e | 0x96 => self.counted(8).and(Some(Value::Other))?, // BINUNICODE8, BINBYTES8, BYTEARRAY8
            b'G' => Value::Float(f64::from_bits(self.input.fixed(8)?.swap_bytes())), // BINFLOAT
            0x88 | 0x89 => Value::Bool(opcode == 0x88),                     // NEWTRUE, NEWFALSE
            b'N' | 0x8f => Value::Other,                                    // NONE, EMPTY_SET
            0x91 => self.pop_to_mark().and(Some(Value::Other))?,            // FROZENSET
            b']' => Value::List(Vec::new()),                                // EMPTY_LIST
            b'l' => Value::List(self.pop_to_mark()?),                       // LIST
            b')' => Value::Tuple(Vec::new()),                               // EMPTY_TUPLE
            0x85..=0x87 => Value::Tuple(self.pop((opcode - 0x84).into())?), // TUPLE1 to TUPLE3
            b't' => Value::Tuple(self.pop_to_mark()?),                      // TUPLE
            b'}' => Value::Object { call: None, state: None, entries: Vec::new() }, // EMPTY_DICT
            b'c' => self.line().and_then(|_module| self.line()).map(Value::Global)?, // GLOBAL
            0x93 => self.stack_global()?,                                   // STACK_GLOBAL
            b'R' | 0x81 => self.call(2)?,                                   // REDUCE, NEWOBJ
            0x92 => self.call(3)?,                                          // NEWOBJ_EX
            b'Q' => Value::Persistent(self.stack.pop()?),                   // BINPERSID
            _ => return self.rearrange(opcode),
        };
        self.stack.push(next);
        self.values.push(value);
        Some(())
    }

    /// The opcodes that make no value.
    fn rearrange(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            0x80 => _ = self.input.take(1)?,           // PROTO
            0x95 => _ = self.input.take(8)?,           // FRAME
            b'(' => self.marks.push(self.stack.len()), // MARK
            b'0' => drop(self.pop(1)?),                // POP
            b'1' | 0x90 => drop(self.pop_to_mark()?),  // POP_MARK, ADDITEMS
            b'b' => {
                // BUILD
                let given = self.stack.pop()?;
                if let Value::Object { state, .. } = self.top()? {
                    *state = Some(given);
                }
            }
            b'a' | b'e' => {
                // APPEND, APPENDS
                let more = if opcode == b'a' { self.pop(1) } else { self.pop_to_mark() }?;
                if let Value::List(items) = self.top()? {
                    items.extend(more);
                }
            }
            b'2' => self.stack.push(*self.stack.last()?), // DUP
            b's' | b'u' => {
                // SETITEM, SETITEMS
                let pairs = if opcode == b's' { self.pop(2) } else { self.pop_to_mark() }?;
                if let Value::Object { entries, .. } = self.top()? {
                    entries.extend(pairs);
                }
            }
            b'q' | b'r' | 0x94 => {
                // BINPUT, LONG_BINPUT, MEMOIZE. Python numbers its memo from zero without gaps.
                let next = self.memo.len() as u64;
                let index = if opcode == 0x94 {
                    next
                } else {
                    self.input.fixed(if opcode == b'q' { 1 } else { 4 })?
                };
                self.memo.push(*self.stack.last().filter(|_| index == next)?);
            }
            b'h' | b'j' => {
                // BINGET, LONG_BINGET
                let index = self.input.fixed(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(index as usize)?);
            }
            _ => return None,
        }
        Some(())
    }

    fn top(&mut self) -> Option<&mut Value<'a>> {
        self.values.get_mut(self.stack.last()?.0 as usize)
    }

    fn stack_global(&mut self) -> Option<Value<'a>> {
        let name = self.pop(2)?[1];
        let Value::Text(name) = self.values[name.0 as usize] else { return None };
        Some(Value::Global(name))
    }

    fn call(&mut self, operands: usize) -> Option<Value<'a>> {
        let call = self.pop(operands)?.first_chunk().copied();
        Some(Value::Object { call, state: None, entries: Vec::new() })
    }

    fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.input.fixed(width)?;
        self.input.take(length.try_into().ok()?)
    }

    fn line(&mut self) -> Option<&'a [u8]> {
        let length = self.input.0.iter().position(|&byte| byte == b'\n')?;
        self.input.take(length + 1)?.get(..length)
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(mark)?)
    }
}

/// A little-endian two's complement integer, if it is positive and fits.
fn long(bytes: &[u8]) -> Value<'static> {
    match (bytes.last(), WireReader(bytes).fixed(bytes.len())) {
        (Some(0..0x80), Some(value)) if bytes.len() <= 8 => Value::Int(value as i64),
        _ => Value::Other,
    }
}
