//! Redis, on a blocking socket. A sorted set has the keys, for scans.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use crate::{Connect, Result, Session};

struct Redis(BufReader<TcpStream>);

pub fn connector(address: String) -> Connect {
    Box::new(move || {
        let stream = TcpStream::connect(&address)?;
        stream.set_nodelay(true)?;
        Ok(Box::new(Redis(BufReader::with_capacity(128 << 10, stream))))
    })
}

impl Redis {
    /// Sends the commands together, and returns all the strings in their replies.
    fn call(&mut self, commands: &[&[&[u8]]]) -> Result<Vec<Vec<u8>>> {
        let mut out = Vec::with_capacity(1200);
        for words in commands {
            write!(out, "*{}\r\n", words.len())?;
            for word in *words {
                write!(out, "${}\r\n", word.len())?;
                out.extend_from_slice(word);
                out.extend(b"\r\n");
            }
        }
        self.0.get_mut().write_all(&out)?;
        let (mut strings, mut left, mut line) = (Vec::new(), commands.len(), String::new());
        while left > 0 {
            line.clear();
            self.0.read_line(&mut line)?;
            left -= 1;
            match line.trim_end().split_at_checked(1) {
                Some(("+" | ":", _) | ("$", "-1")) => {}
                Some(("*", count)) => left += count.parse::<usize>()?,
                Some(("$", len)) => {
                    let mut string = vec![0; len.parse::<usize>()? + 2];
                    self.0.read_exact(&mut string)?;
                    string.truncate(string.len() - 2);
                    strings.push(string);
                }
                _ => return Err(format!("Redis answered {line:?}").into()),
            }
        }
        Ok(strings)
    }
}

impl Session for Redis {
    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.call(&[&[b"GET", key.as_bytes()]])?.pop())
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.call(&[&[b"SET", key.as_bytes(), value]]).map(drop)
    }

    fn insert(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.call(&[&[b"SET", key.as_bytes(), value], &[b"ZADD", b"keys", b"0", key.as_bytes()]]).map(drop)
    }

    fn scan(&mut self, key: &str, limit: u32, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        let (start, limit) = (format!("[{key}"), limit.to_string());
        let keys = self.call(&[&[
            b"ZRANGEBYLEX",
            b"keys",
            start.as_bytes(),
            b"+",
            b"LIMIT",
            b"0",
            limit.as_bytes(),
        ]])?;
        let words: Vec<_> = [&b"MGET"[..]].into_iter().chain(keys.iter().map(Vec::as_slice)).collect();
        self.call(&[&words])?.iter().for_each(|value| visit(value));
        Ok(())
    }
}
