//! Splitting elements into byte planes, and joining them again.
//!
//! The loops are plain Rust that the compiler vectorises. On x86-64 each is compiled a second
//! time for AVX2 and chosen at run time, so both paths give the same bytes by construction.

/// How elements are split: their width in bytes, and how many bits they are first rotated left.
#[derive(Debug, Clone, Copy)]
pub(super) struct PlaneSplit {
    width: u8,
    rotation: u8,
}

impl PlaneSplit {
    pub(super) fn new(width: u8, rotation: u8) -> Option<Self> {
        matches!((width, rotation), (1.., 0) | (2 | 4, 1)).then_some(Self { width, rotation })
    }

    pub(super) fn width(self) -> usize {
        self.width.into()
    }

    pub(super) fn rotation(self) -> u8 {
        self.rotation
    }

    /// Writes the planes end to end, least significant first. Both slices have the same length.
    #[allow(unsafe_code)]
    pub(super) fn split(self, elements: &[u8], planes: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn avx2(shape: PlaneSplit, elements: &[u8], planes: &mut [u8]) {
                shape.split_portable(elements, planes);
            }
            // SAFETY: the processor has AVX2, which is all that the function asks.
            return unsafe { avx2(self, elements, planes) };
        }
        self.split_portable(elements, planes);
    }

    /// The inverse of [`Self::split`]. There is one plane for each byte of an element.
    #[allow(unsafe_code)]
    pub(super) fn join(self, planes: &[&[u8]], elements: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn avx2(shape: PlaneSplit, planes: &[&[u8]], elements: &mut [u8]) {
                shape.join_portable(planes, elements);
            }
            // SAFETY: the processor has AVX2, which is all that the function asks.
            return unsafe { avx2(self, planes, elements) };
        }
        self.join_portable(planes, elements);
    }

    #[inline(always)]
    fn split_portable(self, elements: &[u8], planes: &mut [u8]) {
        match (self.width, self.rotation) {
            (2, 0) => split::<2>(elements, planes, |bytes| bytes),
            (2, _) => split(elements, planes, |bytes| {
                u16::from_le_bytes(bytes).rotate_left(1).to_le_bytes()
            }),
            (4, 0) => split::<4>(elements, planes, |bytes| bytes),
            (4, _) => split(elements, planes, |bytes| {
                u32::from_le_bytes(bytes).rotate_left(1).to_le_bytes()
            }),
            (8, _) => split::<8>(elements, planes, |bytes| bytes),
            (1, _) => planes.copy_from_slice(elements),
            _ => {
                for (place, plane) in
                    planes.chunks_exact_mut(elements.len() / self.width()).enumerate()
                {
                    let blocks = elements.chunks_exact(self.width());
                    plane.iter_mut().zip(blocks).for_each(|(byte, block)| *byte = block[place]);
                }
            }
        }
    }

    #[inline(always)]
    fn join_portable(self, planes: &[&[u8]], elements: &mut [u8]) {
        match (self.width, self.rotation) {
            (2, 0) => join::<2>(planes, elements, |bytes| bytes),
            (2, _) => join(planes, elements, |bytes| {
                u16::from_le_bytes(bytes).rotate_right(1).to_le_bytes()
            }),
            (4, 0) => join::<4>(planes, elements, |bytes| bytes),
            (4, _) => join(planes, elements, |bytes| {
                u32::from_le_bytes(bytes).rotate_right(1).to_le_bytes()
            }),
            (8, _) => join::<8>(planes, elements, |bytes| bytes),
            (1, _) => elements.copy_from_slice(planes[0]),
            _ => {
                for (index, block) in elements.chunks_exact_mut(self.width()).enumerate() {
                    block.iter_mut().zip(planes).for_each(|(byte, plane)| *byte = plane[index]);
                }
            }
        }
    }
}

#[inline(always)]
fn split<const W: usize>(
    elements: &[u8],
    mut planes: &mut [u8],
    rotate: impl Fn([u8; W]) -> [u8; W],
) {
    let elements = elements.as_chunks::<W>().0;
    let count = elements.len();
    let planes: [&mut [u8]; W] = std::array::from_fn(|_| {
        let (plane, rest) = std::mem::take(&mut planes).split_at_mut(count);
        planes = rest;
        plane
    });
    for (index, &element) in elements.iter().enumerate() {
        let bytes = rotate(element);
        for plane in 0..W {
            planes[plane][index] = bytes[plane];
        }
    }
}

#[inline(always)]
fn join<const W: usize>(
    planes: &[&[u8]],
    elements: &mut [u8],
    rotate: impl Fn([u8; W]) -> [u8; W],
) {
    let elements = elements.as_chunks_mut::<W>().0;
    let planes: [&[u8]; W] = std::array::from_fn(|plane| &planes[plane][..elements.len()]);
    for (index, element) in elements.iter_mut().enumerate() {
        *element = rotate(std::array::from_fn(|plane| planes[plane][index]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_vector_and_portable_paths_give_the_same_bytes() {
        for (width, rotation) in [(1, 0), (2, 0), (2, 1), (4, 0), (4, 1), (8, 0), (34, 0)] {
            let shape = PlaneSplit::new(width, rotation).unwrap();
            for count in (1..200).chain([4099]) {
                let elements: Vec<u8> =
                    (0..count * shape.width()).map(|i| (i * i * 31 / 7) as u8).collect();
                let [mut chosen, mut portable, mut joined, mut joined_portable] =
                    [(); 4].map(|()| vec![0; elements.len()]);
                shape.split(&elements, &mut chosen);
                shape.split_portable(&elements, &mut portable);
                assert_eq!(chosen, portable);
                let planes: Vec<&[u8]> = chosen.chunks(count).collect();
                shape.join(&planes, &mut joined);
                shape.join_portable(&planes, &mut joined_portable);
                assert_eq!((&joined, &joined_portable), (&elements, &elements));
            }
        }
    }

    #[test]
    fn rotation_puts_a_floats_exponent_alone_in_the_last_plane() {
        let mut planes = [0; 4];
        PlaneSplit::new(4, 1).unwrap().split(&(-1.0f32).to_le_bytes(), &mut planes);
        assert_eq!(planes, [1, 0, 0, 127]);
    }
}
