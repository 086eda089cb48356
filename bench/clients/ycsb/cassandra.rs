//! Cassandra, through prepared statements in version 4 of its protocol. A driver would take processor time from it.

use std::{
    io::{BufReader, Read, Write},
    net::TcpStream,
};

use crate::{Connect, Result, Session};

const ERROR: u8 = 0x00;
const STARTUP: u8 = 0x01;
const QUERY: u8 = 0x07;
const PREPARE: u8 = 0x09;
const EXECUTE: u8 = 0x0a;
const CONSISTENCY_ONE: [u8; 2] = [0, 1];
const WITH_VALUES_AND_NO_METADATA: u8 = 0x03;

const SCHEMA: [&str; 2] = [
    "CREATE KEYSPACE ycsb WITH replication = {'class': 'SimpleStrategy', 'replication_factor': 1}",
    "CREATE TABLE ycsb.usertable (key text PRIMARY KEY, value blob)",
];
const GET: &str = "SELECT value FROM ycsb.usertable WHERE key = ?";
const PUT: &str = "INSERT INTO ycsb.usertable (key, value) VALUES (?, ?)";
const SCAN: &str = "SELECT value FROM ycsb.usertable WHERE token(key) >= token(?) LIMIT ?";

struct Link(BufReader<TcpStream>);

/// With the ids of its statements, as the protocol spells them.
struct Cassandra {
    link: Link,
    get: Vec<u8>,
    put: Vec<u8>,
    scan: Vec<u8>,
}

fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

pub fn connector(address: String) -> Result<Connect> {
    let mut link = Link::new(&address)?;
    for statement in SCHEMA {
        link.call(QUERY, &[&counted(statement.as_bytes()), &CONSISTENCY_ONE[..], &[0]].concat())?;
    }
    Ok(Box::new(move || {
        let mut link = Link::new(&address)?;
        let (get, put, scan) = (link.prepare(GET)?, link.prepare(PUT)?, link.prepare(SCAN)?);
        Ok(Box::new(Cassandra { link, get, put, scan }))
    }))
}

impl Link {
    fn new(address: &str) -> Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        let mut link = Self(BufReader::with_capacity(128 << 10, stream));
        link.call(STARTUP, b"\0\x01\0\x0bCQL_VERSION\0\x053.0.0")?;
        Ok(link)
    }

    fn call(&mut self, opcode: u8, body: &[u8]) -> Result<Vec<u8>> {
        self.0.get_mut().write_all(&[&[4, 0, 0, 0, opcode][..], &counted(body)].concat())?;
        let mut header = [0; 9];
        self.0.read_exact(&mut header)?;
        let [_, flags, _, _, opcode, len @ ..] = header;
        let mut body = vec![0; u32::from_be_bytes(len) as usize];
        self.0.read_exact(&mut body)?;
        if opcode == ERROR || flags != 0 {
            return Err(format!("Cassandra answered {}", body.escape_ascii()).into());
        }
        Ok(body)
    }

    fn prepare(&mut self, statement: &str) -> Result<Vec<u8>> {
        let body = self.call(PREPARE, &counted(statement.as_bytes()))?;
        Ok(body[4..6 + usize::from(u16::from_be_bytes([body[4], body[5]]))].to_vec())
    }

    /// Visits the one column of each row.
    fn execute(&mut self, id: &[u8], values: &[&[u8]], visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        let mut body = [id, &CONSISTENCY_ONE, &[WITH_VALUES_AND_NO_METADATA, 0, values.len() as u8]].concat();
        values.iter().for_each(|value| body.extend(counted(value)));
        let body = self.call(EXECUTE, &body)?;
        // After the kind, the flags, and the counts of columns and rows.
        let mut rest = body.get(16..).unwrap_or_default();
        while let Some((len, after)) = rest.split_first_chunk() {
            let (value, after) =
                after.split_at_checked(u32::from_be_bytes(*len) as usize).ok_or("a row is cut short")?;
            visit(value);
            rest = after;
        }
        Ok(())
    }
}

impl Session for Cassandra {
    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>> {
        let mut found = None;
        self.link.execute(&self.get, &[key.as_bytes()], &mut |value| found = Some(value.to_vec()))?;
        Ok(found)
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.link.execute(&self.put, &[key.as_bytes(), value], &mut |_| {})
    }

    fn scan(&mut self, key: &str, limit: u32, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        self.link.execute(&self.scan, &[key.as_bytes(), &limit.to_be_bytes()], visit)
    }
}
