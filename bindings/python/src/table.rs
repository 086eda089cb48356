use millpond::{Bytes, Error, ErrorKind, Key, KeyType, Put, ScanOptions, TableOptions, admin::units::Size};
use pyo3::{prelude::*, types::PyBytes};

use crate::{
    call::{Handle, blocking, exception},
    key::{Keys, Value, Values, key_from, key_into, record_into},
    scan::{Row, Scan},
};

type Object<'py> = Bound<'py, PyAny>;

/// The arguments of `Store.table`.
#[derive(FromPyObject)]
pub struct Declaration<'py>(
    /// The key's type.
    Option<String>,
    /// Each index's name and type, and whether it must be unique.
    Vec<(String, String, bool)>,
    /// The splits.
    Option<Object<'py>>,
    /// The range size.
    Option<String>,
    /// How many servers.
    Option<u32>,
    /// The engine.
    Option<String>,
);

impl Declaration<'_> {
    pub fn options(self) -> PyResult<TableOptions> {
        let Self(key, indexes, splits, range_size, servers, engine) = self;
        let mut options = TableOptions::new();
        if let Some(key) = key {
            options = options.key(key_type(&key)?);
        }
        for (name, key, unique) in indexes {
            let key = key_type(&key)?;
            options = if unique { options.unique_index(&name, key) } else { options.index(&name, key) };
        }
        if let Some(splits) = splits {
            options = options.splits(Keys::new(&splits)?.each());
        }
        if let Some(size) = range_size {
            options =
                options.range_size(bytes_in(&size).map_err(|error| exception(error.context("range_size")))?);
        }
        if let Some(servers) = servers {
            options = options.servers(servers);
        }
        if let Some(engine) = engine {
            options = options.engine(engine.parse().map_err(exception)?);
        }
        Ok(options)
    }
}

fn key_type(text: &str) -> PyResult<KeyType> {
    text.parse().map_err(exception)
}

fn bytes_in(size: &str) -> millpond::Result<u64> {
    match Size::parse(size)? {
        Size::Bytes(bytes) => Ok(bytes),
        Size::Percent(_) => Err(Error::new(ErrorKind::Invalid, "give bytes, such as 4M, and no percentage")),
    }
}

/// The start, the stop, whether to go in reverse, and the limit.
#[derive(FromPyObject)]
struct Bounds<'py>(Option<Object<'py>>, Option<Object<'py>>, bool, Option<u64>);

impl Bounds<'_> {
    fn options(self) -> PyResult<ScanOptions> {
        let Self(start, stop, reverse, limit) = self;
        let mut options = ScanOptions::new().reverse(reverse);
        if let Some(start) = start {
            options = options.start(key_from(&start)?);
        }
        if let Some(stop) = stop {
            options = options.stop(key_from(&stop)?);
        }
        if let Some(limit) = limit {
            options = options.limit(limit);
        }
        Ok(options)
    }
}

fn found<'py>(
    py: Python<'py>,
    find: impl FnOnce() -> millpond::Result<Option<(Key, Bytes)>> + Send,
) -> PyResult<Option<Object<'py>>> {
    blocking(py, find)?.map(|record| record_into(py, record)).transpose()
}

/// Its server's id and node, its count, and its lowest and highest key.
type Range<'py> = (Option<String>, Option<String>, u64, Option<Object<'py>>, Option<Object<'py>>);

#[pyclass(frozen, module = "millpond._native")]
pub struct Table(pub Handle<millpond::Table>);

#[pymethods]
impl Table {
    fn key_type(&self) -> String {
        self.0.key_type().to_string()
    }

    fn indexes(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        Ok(blocking(py, || self.0.indexes())?.into_iter().map(|index| index.name).collect())
    }

    fn add_index(&self, py: Python<'_>, name: &str, key: &str, unique: bool) -> PyResult<Index> {
        let key = key_type(key)?;
        Ok(Index(blocking(py, || self.0.add_index(name, key, unique))?.into()))
    }

    fn index(&self, py: Python<'_>, name: &str) -> PyResult<Index> {
        Ok(Index(blocking(py, || self.0.index(name))?.into()))
    }

    fn put(
        &self,
        key: &Object<'_>,
        value: &Object<'_>,
        index: Vec<(String, Object<'_>)>,
        check: bool,
        expected: Option<Object<'_>>,
    ) -> PyResult<()> {
        let mut put = Put::new();
        for (name, key) in &index {
            put = put.index(name, key_from(key)?);
        }
        if check {
            let expected = expected.as_ref().map(Value::new).transpose()?;
            put = put.expect(expected.as_ref().map(Value::bytes).transpose()?);
        }
        let (py, key, value) = (key.py(), key_from(key)?, Value::new(value)?);
        let bytes = value.bytes()?;
        blocking(py, || self.0.put_with(key, bytes, &put))
    }

    fn put_many(
        &self,
        keys: &Object<'_>,
        values: &Object<'_>,
        index: Vec<(String, Object<'_>)>,
    ) -> PyResult<()> {
        let columns = index.iter().map(|(name, keys)| Ok((name.as_str(), Keys::new(keys)?)));
        let columns = columns.collect::<PyResult<Vec<_>>>()?;
        let (py, keys, values) = (keys.py(), Keys::new(keys)?, Values::new(values)?);
        let slices = values.slices()?;
        blocking(py, || {
            let columns: Vec<(_, Vec<_>)> =
                columns.into_iter().map(|(name, keys)| (name, keys.each().collect())).collect();
            let index: Vec<_> = columns.iter().map(|(name, keys)| (*name, &keys[..])).collect();
            self.0.put_many(keys.each(), &slices, &index)
        })
    }

    fn get<'py>(&self, key: &Object<'py>) -> PyResult<Option<Bound<'py, PyBytes>>> {
        let (py, key) = (key.py(), key_from(key)?);
        Ok(blocking(py, || self.0.get(key))?.map(|value| PyBytes::new(py, &value)))
    }

    fn get_many<'py>(&self, keys: &Object<'py>) -> PyResult<Vec<Option<Bound<'py, PyBytes>>>> {
        let (py, keys) = (keys.py(), Keys::new(keys)?);
        let values = blocking(py, || self.0.get_many(keys.each()))?;
        Ok(values.into_iter().map(|value| value.map(|value| PyBytes::new(py, &value))).collect())
    }

    fn delete(&self, key: &Object<'_>) -> PyResult<()> {
        let (py, key) = (key.py(), key_from(key)?);
        blocking(py, || self.0.delete(key))
    }

    fn delete_many(&self, keys: &Object<'_>) -> PyResult<()> {
        let (py, keys) = (keys.py(), Keys::new(keys)?);
        blocking(py, || self.0.delete_many(keys.each()))
    }

    fn scan(&self, bounds: Bounds<'_>, owner: Py<PyAny>) -> PyResult<Scan> {
        Ok(Scan::new(self.0.scan(&bounds.options()?).map_err(exception)?, Row::Record, owner))
    }

    fn first<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        found(py, || self.0.first())
    }

    fn last<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        found(py, || self.0.last())
    }

    fn next<'py>(&self, key: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        let (py, key) = (key.py(), key_from(key)?);
        found(py, || self.0.next(key))
    }

    fn prev<'py>(&self, key: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        let (py, key) = (key.py(), key_from(key)?);
        found(py, || self.0.prev(key))
    }

    fn floor<'py>(&self, key: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        let (py, key) = (key.py(), key_from(key)?);
        found(py, || self.0.floor(key))
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Vec<Range<'py>>> {
        let end = |key: Option<Key>| key.map(|key| key_into(py, &key)).transpose();
        let range = |stats: millpond::RangeStats| {
            let (server, node) = stats.server.unzip();
            Ok((server, node, stats.count, end(stats.min)?, end(stats.max)?))
        };
        blocking(py, || self.0.stats())?.into_iter().map(range).collect()
    }
}

#[pyclass(frozen, module = "millpond._native")]
pub struct Index(Handle<millpond::Index>);

#[pymethods]
impl Index {
    fn key_type(&self) -> String {
        self.0.key_type().to_string()
    }

    fn unique(&self) -> bool {
        self.0.is_unique()
    }

    fn scan(&self, bounds: Bounds<'_>, owner: Py<PyAny>) -> PyResult<Scan> {
        Ok(Scan::new(self.0.scan(&bounds.options()?).map_err(exception)?, Row::Entry, owner))
    }

    fn within(&self, low: &Object<'_>, high: &Object<'_>, owner: Py<PyAny>) -> PyResult<Scan> {
        Ok(Scan::new(self.0.within(key_from(low)?, key_from(high)?).map_err(exception)?, Row::Entry, owner))
    }

    fn add_many(&self, keys: &Object<'_>, index_keys: &Object<'_>) -> PyResult<()> {
        let (py, keys, index_keys) = (keys.py(), Keys::new(keys)?, Keys::new(index_keys)?);
        blocking(py, || self.0.add_many(keys.each().zip(index_keys.each())))
    }
}
