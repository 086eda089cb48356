//! Arrays of every form go in and come back.

use std::path::Path;

use millpond_archive::{Depth, Fs, StoredStep, model::ModelFs};
use millpond_model::{DType, ErrorKind, Region};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::*;

fn stored(source: &mut Source) -> (ModelFs, StoredStep<ModelFs>) {
    let fs = ModelFs::new();
    let directory = create(fs.clone(), ROOT);
    begin(&directory, 1).commit(&[publish("s", 0, 0)], source).unwrap();
    let step = directory.open_step(&key("s", 0, 0)).unwrap();
    assert_eq!((step.meta(), step.check(Depth::Contents)), (&source.0, vec![]));
    (fs, step)
}

fn assert_reads(source: &Source, step: &StoredStep<ModelFs>, region: &Region) {
    assert!(read(step, 0, region).unwrap() == source.expected(&key("s", 0, 0), 0, region), "{region}");
}

proptest! {
    #[test]
    fn any_box_of_a_small_array_comes_back(
        dtype in prop::sample::select(&DType::ALL[..]),
        axes in prop::collection::vec([0..3u64, 0..4u64, 0..3u64], 0..4),
        holes: bool,
    ) {
        let column = |i: usize| axes.iter().map(|axis| axis[i]).collect::<Vec<_>>();
        let shape: Vec<u64> = axes.iter().map(|axis| axis.iter().sum()).collect();
        let mut array = variable("a/b/c", dtype, &shape);
        if holes {
            array = sparse(array, &[7; 16][..dtype.size()], &[Region::new(&column(2), &column(0))]);
        }
        let mut source = Source::new(vec![array]);
        let (_, step) = stored(&mut source);
        assert_reads(&source, &step, &Region::new(&column(0), &column(1)));
        assert_reads(&source, &step, &Region::whole(&shape));
    }
}

#[test]
fn boxes_cross_spans_chunks_and_padding() {
    let mut source = Source::new(vec![variable("T", DType::Float64, &[2, 2051, 1031])]);
    let (fs, step) = stored(&mut source);
    assert_eq!(
        Vec::from_iter(below(&fs, "s/0/T")),
        ["c.0.0.0", "c.0.1.0", "c.1.0.0", "c.1.1.0", "zarr.json"]
    );
    assert_reads(&source, &step, &Region::whole(&[2, 2051, 1031]));
    assert_reads(&source, &step, &Region::new(&[0, 900, 17], &[2, 1151, 1000]));
    assert_eq!(
        step.read(0, &Region::whole(&[3, 1, 1]), &mut |_, _| {}).unwrap_err().kind(),
        ErrorKind::Invalid
    );
    assert_eq!(step.read(1, &Region::whole(&[]), &mut |_, _| {}).unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn a_huge_sparse_array_is_cheap() {
    let side = 1_000_003;
    let blocks = [Region::new(&[500_000, 7], &[1000, 1000]), Region::new(&[side - 3, side - 2], &[3, 2])];
    let mut source =
        Source::new(vec![sparse(variable("T", DType::Int32, &[side, side]), &[1, 2, 3, 4], &blocks)]);
    let (fs, step) = stored(&mut source);
    assert!(fs.dump().values().flatten().map(Vec::len).sum::<usize>() < 16 << 20);
    assert_reads(&source, &step, &Region::new(&[499_990, 0], &[1500, 1500]));
    assert_reads(&source, &step, &Region::new(&[side - 600, side - 600], &[600, 600]));
}

/// Every leaf of a manifest is replaced in turn, with a checksum to match.
#[test]
fn no_manifest_makes_the_reader_panic() {
    fn pointers(value: &Value, at: String, all: &mut Vec<String>) {
        match value {
            Value::Array(items) => {
                (0..items.len()).for_each(|i| pointers(&items[i], format!("{at}/{i}"), all))
            }
            Value::Object(items) => {
                items.iter().for_each(|(k, item)| pointers(item, format!("{at}/{k}"), all))
            }
            _ => {}
        }
        all.push(at);
    }

    let holed = sparse(variable("g/b", DType::Int8, &[4]), &[1], &[Region::new(&[1], &[2])]);
    let (fs, _) = stored(&mut Source::new(vec![variable("a", DType::Int16, &[2, 3]), holed]));
    let path = Path::new(ROOT).join("s/0/.millpond");
    let good = serde_json::from_slice::<Value>(fs.dump()[&path].as_ref().unwrap()).unwrap()["body"].take();
    let mut all = Vec::new();
    pointers(&good, String::new(), &mut all);
    let mut opened = 0;
    for pointer in all {
        for bad in
            [json!(0), json!(1), json!(1u64 << 40), json!(u64::MAX), json!([]), json!(null), json!("../x")]
        {
            let mut body = good.clone();
            *body.pointer_mut(&pointer).unwrap() = bad;
            let crc32c = crc_fast::crc32_iscsi(format!("1{body}").as_bytes());
            fs.remove_file(&path).unwrap();
            fs.write_new(&path, json!({"version": 1, "crc32c": crc32c, "body": body}).to_string().as_bytes())
                .unwrap();
            match open(&fs).open_step(&key("s", 0, 0)) {
                Err(error) => assert_eq!(error.kind(), ErrorKind::Corrupt),
                Ok(step) => {
                    opened += 1;
                    step.check(Depth::Contents);
                    for (index, variable) in step.meta().variables.iter().enumerate() {
                        let corner: Vec<_> = variable.shape.iter().map(|&len| len.min(9)).collect();
                        let _ = read(&step, index, &Region::whole(&corner));
                    }
                }
            }
        }
    }
    assert!(opened > 20);
}
