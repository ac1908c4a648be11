//! The pieces of Tender's binary formats: LEB128 integers and length-prefixed bytes.

/// Appends values to a buffer in the form that [`WireReader`] takes back.
pub trait WireWriter {
    fn put_uint(&mut self, value: impl Into<u64>);
    fn put_int(&mut self, value: i64);
    fn put_count(&mut self, count: usize);
    fn put_bytes(&mut self, bytes: &[u8]);
}

impl WireWriter for Vec<u8> {
    fn put_uint(&mut self, value: impl Into<u64>) {
        let mut value = value.into();
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    fn put_int(&mut self, value: i64) {
        self.put_uint(((value << 1) ^ (value >> 63)) as u64);
    }

    fn put_count(&mut self, count: usize) {
        self.put_uint(count as u64);
    }

    fn put_bytes(&mut self, bytes: &[u8]) {
        self.put_count(bytes.len());
        self.extend_from_slice(bytes);
    }
}

/// A cursor over untrusted bytes. Every read gives `None` where the bytes do not hold the value.
#[derive(Debug, Clone)]
pub struct WireReader<'a>(pub &'a [u8]);

impl<'a> WireReader<'a> {
    pub fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// A little-endian integer of `width` bytes, at most eight.
    pub fn fixed(&mut self, width: usize) -> Option<u64> {
        Some(self.take(width)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    pub fn uint<T: TryFrom<u64>>(&mut self) -> Option<T> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            if shift == 63 && byte > 1 {
                break;
            }
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return value.try_into().ok();
            }
        }
        None
    }

    pub fn int(&mut self) -> Option<i64> {
        self.uint::<u64>().map(|value| (value >> 1) as i64 ^ -((value & 1) as i64))
    }

    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.uint()?;
        self.take(length)
    }

    /// A count of at most `most`, then that many items.
    pub fn list<T>(
        &mut self,
        most: usize,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        let count = self.uint().filter(|&count: &usize| count <= most && count <= self.0.len())?;
        (0..count).map(|_| item(self)).collect()
    }

    /// `Some` when every byte has been read.
    pub fn end(&self) -> Option<()> {
        self.0.is_empty().then_some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_round_trip_at_their_edges() {
        for value in [0, 1, -1, 63, 64, -65, i64::MAX, i64::MIN] {
            let mut bytes = Vec::new();
            bytes.put_int(value);
            bytes.put_uint(value as u64);
            let mut reader = WireReader(&bytes);
            assert_eq!((reader.int(), reader.uint()), (Some(value), Some(value as u64)));
            assert_eq!(reader.end(), Some(()));
        }
    }

    #[test]
    fn an_integer_wider_than_its_type_is_refused() {
        assert_eq!(WireReader(&[0xff; 11]).uint::<u64>(), None);
        assert_eq!(WireReader(&[0x80, 0x02]).uint::<u8>(), None);
    }
}
