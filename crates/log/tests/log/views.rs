//! The copy kernel against a model that moves one byte at a time.

use millpond_log::{ArrayView, ArrayViewMut, Files, Pool, Records};
use millpond_model::{DType, ErrorKind};
use proptest::prelude::*;

use crate::{noise, records::put, seated};

#[derive(Clone, Debug)]
struct Case {
    dtype: DType,
    shape: Vec<u64>,
    strides: Vec<isize>,
    big_endian: bool,
}

impl Case {
    /// For each byte of the dense form, where it is in a buffer. Also where the first element is.
    fn places(&self) -> (Vec<usize>, usize) {
        let axes = || self.shape.iter().zip(&self.strides);
        let first =
            3 - axes().map(|(&len, &stride)| (len.max(1) as isize - 1) * stride.min(0)).sum::<isize>();
        let elements = axes().fold(vec![first], |places, (&len, &stride)| {
            places.iter().flat_map(|place| (0..len as isize).map(move |i| place + i * stride)).collect()
        });
        let flip = if self.big_endian { self.dtype.word_size() - 1 } else { 0 };
        let bytes = |&place: &isize| (0..self.dtype.size()).map(move |byte| place as usize + (byte ^ flip));
        (elements.iter().flat_map(bytes).collect(), first as usize)
    }

    fn view_mut<'a>(&self, memory: &'a mut [u8], first: usize) -> ArrayViewMut<'a> {
        let first = memory.as_mut_ptr().wrapping_add(first);
        // SAFETY: the buffer holds every place.
        let view = unsafe { ArrayViewMut::from_raw(first, self.dtype, &self.shape, Some(&self.strides)) };
        if self.big_endian { view.unwrap().big_endian() } else { view.unwrap() }
    }

    /// Copies out and in, leaving off some elements at each end.
    fn check(&self, cut: (usize, usize)) {
        let ((places, first), size) = (self.places(), self.dtype.size());
        let start = (cut.0 * size).min(places.len());
        let part = &places[start..places.len().saturating_sub(cut.1 * size).max(start)];
        let memory = noise(places.iter().max().unwrap_or(&0) + 70);

        let address = memory.as_ptr().wrapping_add(first);
        // SAFETY: the buffer holds every place.
        let view =
            unsafe { ArrayView::from_raw(address, self.dtype, &self.shape, Some(&self.strides)) }.unwrap();
        let view = if self.big_endian { view.big_endian() } else { view };
        let mut dense = vec![0; part.len()];
        view.load(start as u64, &mut dense);
        assert!(dense.iter().zip(part).all(|(&byte, &place)| byte == memory[place]), "gathering {self:?}");

        let (mut got, mut expected) = (vec![0; memory.len()], vec![0; memory.len()]);
        part.iter().for_each(|&place| expected[place] = memory[place]);
        self.view_mut(&mut got, first).store(start as u64, &dense);
        assert!(got == expected, "scattering {self:?}");

        if dense.len() >= 1 << 20 {
            let (dir, seat) = seated();
            let pool = Pool::create(&seat, 8 << 20).unwrap();
            let record = put(&pool, 0, &dense);
            got.fill(0);
            let mut to = self.view_mut(&mut got, first);
            let files = Files::new(seat.folder(), dir.path().into(), None);
            Records::new(&pool, &files).copy(&record, 0, record.len, &mut to, start as u64).unwrap();
            assert!(got == expected, "reading into {self:?}");
        }

        let element = noise(size);
        places.iter().enumerate().for_each(|(i, &place)| expected[place] = element[i % size]);
        self.view_mut(&mut got, first).fill(&element);
        assert!(got == expected, "filling {self:?}");
    }
}

/// Arrays that are sliced, padded, reversed, broadcast and permuted.
fn cases() -> impl Strategy<Value = Case> {
    let len = prop_oneof![1 => Just(0u64), 20 => 1..5u64, 5 => 30..70u64];
    let step = prop_oneof![6 => Just(1isize), 3 => -2..3isize];
    let padding_bytes = prop_oneof![3 => Just(0isize), 1 => 0..20isize];
    let axes = prop::collection::vec((len, step, padding_bytes, 0..2u8), 0..6)
        .prop_filter("too large", |axes| axes.iter().map(|axis| axis.0.max(1)).product::<u64>() < 10_000);
    (prop::sample::select(&DType::ALL[..]), axes, any::<bool>()).prop_map(|(dtype, axes, big_endian)| {
        let mut fastest_first: Vec<_> = (0..axes.len()).rev().collect();
        fastest_first.sort_by_key(|&axis| axes[axis].3);
        let (mut strides, mut reach) = (vec![0; axes.len()], dtype.size() as isize);
        for axis in fastest_first {
            let (len, step, padding_bytes, _) = axes[axis];
            strides[axis] = reach * step;
            reach = reach * (len as isize * step.abs()).max(1) + padding_bytes;
        }
        Case { dtype, shape: axes.iter().map(|axis| axis.0).collect(), strides, big_endian }
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_layout_copies_as_the_model_does(case in cases(), cut in prop_oneof![Just((0, 0)), (0..40usize, 0..40usize)]) {
        case.check(cut);
    }
}

#[test]
fn arrays_large_enough_to_be_streamed_copy_as_the_model_does() {
    let case = |dtype, shape: &[u64], strides: &[isize], big_endian| Case {
        dtype,
        shape: shape.into(),
        strides: strides.into(),
        big_endian,
    };
    for case in [
        case(DType::Float64, &[140_001], &[8], false),
        case(DType::Complex64, &[140_001], &[8], true),
        case(DType::Float32, &[280_001], &[-8], false),
        case(DType::Float64, &[2, 70, 1001], &[-600_000, 8024, 8], false),
        case(DType::Float32, &[3500, 77], &[316, 4], false),
        case(DType::Float64, &[47_000, 3], &[32, 8], false),
        case(DType::Float64, &[401, 351], &[8, 3208], false),
        case(DType::UInt8, &[45, 40, 601], &[1, 45, 1800], false),
    ] {
        case.check((5, 3));
    }
}

#[test]
fn a_view_must_match_its_data() {
    assert_eq!(ArrayView::new(&[0i32; 5], &[2, 3]).unwrap_err().kind(), ErrorKind::Invalid);
    assert!(ArrayView::scalar(&1.5f64).shape().is_empty());
    // SAFETY: none of these has an element that could be read.
    unsafe {
        assert!(ArrayView::from_raw(std::ptr::null(), DType::Int8, &[1], None).is_err());
        assert!(ArrayView::from_raw(std::ptr::null(), DType::Int8, &[0], Some(&[1, 1])).is_err());
        ArrayView::from_raw(std::ptr::null(), DType::Int8, &[0], None).unwrap().load(0, &mut []);
    }
}
