//! Millpond.

use std::{collections::BTreeMap, time::Instant};

use millpond::{Field, ScanOptions, Store, Table, TableOptions};

use crate::{Connect, Result, Session, workload};

pub struct Pond {
    store: Store,
    table: Table,
}

impl Pond {
    pub fn open(path: &str) -> Result<Self> {
        let store = Store::open(path)?;
        Ok(Self { table: store.table_with("usertable", &TableOptions::new().key(Field::Str))?, store })
    }

    pub fn connector(&self) -> Connect {
        let table = self.table.clone();
        Box::new(move || Ok(Box::new(table.clone())))
    }

    fn bulk_table(&self) -> Result<Table> {
        Ok(self.store.table_with("bulk", &TableOptions::new().key(Field::Str))?)
    }

    pub fn put_many(&self, count: u64) -> Result<f64> {
        let (keys, values): (Vec<_>, Vec<_>) =
            (0..count).map(|number| (workload::key(number), workload::value(number))).unzip();
        let (table, began) = (self.bulk_table()?, Instant::now());
        table.put_many(keys, &values, &[])?;
        Ok(count as f64 / began.elapsed().as_secs_f64())
    }

    pub fn get_many(&self, count: u64) -> Result<f64> {
        let numbers: Vec<_> = (0..count).map(|position| workload::scramble(!position) % count).collect();
        let keys: Vec<_> = numbers.iter().copied().map(workload::key).collect();
        let (table, began) = (self.bulk_table()?, Instant::now());
        let values = table.get_many(keys)?;
        let rate = count as f64 / began.elapsed().as_secs_f64();
        let is_right = |(number, value): (u64, Option<millpond::Bytes>)| {
            value.is_some_and(|value| workload::is_value_of(number, &value))
        };
        if numbers.into_iter().zip(values).all(is_right) { Ok(rate) } else { Err("a record is wrong".into()) }
    }

    pub fn largest_share(&self, servers: u64) -> Result<f64> {
        let mut counts = BTreeMap::new();
        self.table
            .stats()?
            .into_iter()
            .for_each(|range| *counts.entry(range.server).or_insert(0) += range.count);
        Ok((counts.values().max().ok_or("it has no range")? * servers) as f64
            / counts.values().sum::<u64>() as f64)
    }
}

impl Session for Table {
    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(Table::get(self, key)?.map(Into::into))
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        Ok(Table::put(self, key, value)?)
    }

    fn scan(&mut self, key: &str, limit: u32, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        let mut records = Table::scan(self, &ScanOptions::new().start(key).limit(limit.into()))?;
        Ok(records.try_for_each(|record| record.map(|(_, value)| visit(&value)))?)
    }
}
