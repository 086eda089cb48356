//! Tables' keys and values, from Python's objects and back. `_records.py` deals with the rarer kinds.

use millpond::{Bytes, Key};
use pyo3::{
    IntoPyObjectExt, intern,
    prelude::*,
    types::{PyBytes, PyFloat, PyInt, PyList, PyString, PyTuple},
};

use crate::array::Array;

fn records(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(intern!(py, "millpond._records"))
}

/// Only the exact built-in types, since a bool is an int too.
fn built_in(object: &Bound<'_, PyAny>) -> Option<Key> {
    if object.is_exact_instance_of::<PyInt>() {
        object.extract::<i64>().map(i128::from).or_else(|_| object.extract()).ok().map(Key::Int)
    } else if let Ok(number) = object.cast::<PyFloat>() {
        Some(Key::Float(number.value()))
    } else if let Ok(text) = object.cast::<PyString>() {
        text.to_str().ok().map(Key::from)
    } else {
        object.cast::<PyBytes>().ok().map(|bytes| bytes.as_bytes().into())
    }
}

fn field_from(object: &Bound<'_, PyAny>) -> PyResult<Key> {
    if let Some(key) = built_in(object) {
        return Ok(key);
    }
    let plain = records(object.py())?.call_method1("plain_field", (object,))?;
    built_in(&plain).map_or_else(|| plain.getattr("bits")?.extract().map(Key::Quad), Ok)
}

pub fn key_from(object: &Bound<'_, PyAny>) -> PyResult<Key> {
    if let Some(key) = built_in(object) {
        return Ok(key);
    }
    let fields = match object.cast::<PyTuple>() {
        Ok(fields) => Some(fields.clone()),
        Err(_) => records(object.py())?.call_method1("fields_of", (object,))?.extract()?,
    };
    match fields {
        Some(fields) => {
            fields.iter().map(|field| field_from(&field)).collect::<PyResult<_>>().map(Key::Tuple)
        }
        None => field_from(object),
    }
}

pub fn key_into<'py>(py: Python<'py>, key: &Key) -> PyResult<Bound<'py, PyAny>> {
    match key {
        Key::Int(value) => match i64::try_from(*value) {
            Ok(small) => small.into_bound_py_any(py),
            Err(_) => value.into_bound_py_any(py),
        },
        Key::Float(value) => value.into_bound_py_any(py),
        Key::Quad(bits) => records(py)?.call_method1("long_double", (bits,)),
        Key::Str(text) => text.into_bound_py_any(py),
        Key::Bytes(bytes) => PyBytes::new(py, bytes).into_bound_py_any(py),
        Key::Tuple(fields) => {
            let fields = fields.iter().map(|field| key_into(py, field)).collect::<PyResult<Vec<_>>>()?;
            PyTuple::new(py, fields)?.into_bound_py_any(py)
        }
        _ => unreachable!("the library has no other kind of key"),
    }
}

pub fn record_into<'py>(py: Python<'py>, (key, value): (Key, Bytes)) -> PyResult<Bound<'py, PyAny>> {
    (key_into(py, &key)?, PyBytes::new(py, &value)).into_bound_py_any(py)
}

/// Bytes that stay where they are while the GIL is released.
pub enum Value<'py> {
    Bytes(Bound<'py, PyBytes>),
    Array(Array<'py>),
}

impl<'py> Value<'py> {
    pub fn new(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        match object.cast::<PyBytes>() {
            Ok(bytes) => Ok(Self::Bytes(bytes.clone())),
            Err(_) => {
                let flat = records(object.py())?.call_method1("flat_bytes", (object,))?;
                Array::new(&flat, "uint8").map(Self::Array)
            }
        }
    }

    pub fn bytes(&self) -> PyResult<&[u8]> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.as_bytes()),
            Self::Array(array) => array.bytes(),
        }
    }
}

/// The values of a bulk call: a list of them, or the count of an array's rows and its bytes.
pub enum Values<'py> {
    Listed(Vec<Value<'py>>),
    Rows(usize, Value<'py>),
}

impl<'py> Values<'py> {
    pub fn new(values: &Bound<'py, PyAny>) -> PyResult<Self> {
        if let Ok(list) = values.cast::<PyList>() {
            return list.iter().map(|value| Value::new(&value)).collect::<PyResult<_>>().map(Self::Listed);
        }
        let (count, rows) = values.extract()?;
        Ok(Self::Rows(count, Value::new(&rows)?))
    }

    pub fn slices(&self) -> PyResult<Vec<&[u8]>> {
        match self {
            Self::Listed(values) => values.iter().map(Value::bytes).collect(),
            Self::Rows(count, rows) => {
                let bytes = rows.bytes()?;
                let width = bytes.len().checked_div(*count).unwrap_or(0);
                Ok((0..*count).map(|row| &bytes[row * width..][..width]).collect())
            }
        }
    }
}

/// One field of many keys.
enum Column {
    Listed(Vec<Key>),
    /// NumPy's letter for their kind, and their bits.
    Numbers(char, Vec<[u8; 8]>),
}

impl Column {
    fn new(column: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(list) = column.cast::<PyList>() {
            return list.iter().map(|key| key_from(&key)).collect::<PyResult<_>>().map(Self::Listed);
        }
        let (kind, numbers) = column.extract()?;
        Ok(Self::Numbers(kind, Value::new(&numbers)?.bytes()?.as_chunks().0.to_vec()))
    }

    fn into_keys(self) -> Box<dyn Iterator<Item = Key>> {
        match self {
            Self::Listed(keys) => Box::new(keys.into_iter()),
            Self::Numbers(kind, numbers) => Box::new(numbers.into_iter().map(move |bits| match kind {
                'i' => i64::from_ne_bytes(bits).into(),
                'u' => u64::from_ne_bytes(bits).into(),
                _ => f64::from_ne_bytes(bits).into(),
            })),
        }
    }
}

/// The keys of a bulk call, from `_records.key_columns`. Those in arrays are made without the GIL.
pub struct Keys {
    are_tuples: bool,
    columns: Vec<Column>,
}

impl Keys {
    pub fn new(keys: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (_, are_tuples, columns): (usize, _, Vec<_>) = keys.extract()?;
        Ok(Self { are_tuples, columns: columns.iter().map(Column::new).collect::<PyResult<_>>()? })
    }

    pub fn each(self) -> impl Iterator<Item = Key> {
        let mut columns: Vec<_> = self.columns.into_iter().map(Column::into_keys).collect();
        std::iter::from_fn(move || match &mut columns[..] {
            [] => None,
            [only] if !self.are_tuples => only.next(),
            all => all.iter_mut().map(Iterator::next).collect::<Option<_>>().map(Key::Tuple),
        })
    }
}
