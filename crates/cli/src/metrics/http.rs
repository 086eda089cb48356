//! Serves one page over HTTP, one request a connection, with a limit on all that a peer can take up.

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use millpond::Result;

/// A further one ends the oldest, so idle connections cannot keep a scraper out.
const CONNECTIONS_MAX: usize = 32;
/// Those that were ended may still be waiting for the page.
const THREADS_MAX: usize = 4 * CONNECTIONS_MAX;
const REQUEST_BYTES_MAX: usize = 8 << 10;
const HEADERS_MAX: usize = 64;
/// For the whole request, and again for the whole response.
const TRANSFER_TIME_MAX: Duration = Duration::from_secs(5);
/// Closing with bytes unread would reset the connection before the peer has the response.
const LINGER_TIME: Duration = Duration::from_millis(200);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

const BAD: &str = "400 Bad Request";
const TOO_LARGE: &str = "431 Request Header Fields Too Large";

pub fn serve(listener: &TcpListener, page: impl Fn() -> Result<String> + Send + Sync + 'static) {
    let (page, mut open) = (Arc::new(page), VecDeque::<Weak<TcpStream>>::new());
    for accepted in listener.incoming() {
        let Ok(stream) = accepted.map(Arc::new) else {
            thread::sleep(ACCEPT_RETRY_DELAY);
            continue;
        };
        open.retain(|stream| stream.strong_count() > 0);
        if open.len() >= CONNECTIONS_MAX
            && let Some(oldest) = open.pop_front().and_then(|oldest| oldest.upgrade())
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        if Arc::strong_count(&page) <= THREADS_MAX {
            open.push_back(Arc::downgrade(&stream));
            let page = page.clone();
            let _ = thread::Builder::new().spawn(move || answer(&stream, &*page));
        }
    }
}

fn answer(stream: &TcpStream, page: &dyn Fn() -> Result<String>) -> io::Result<()> {
    let request = read_request(Timed::new(stream, TRANSFER_TIME_MAX))?;
    let (status, body) = match request.as_ref().map(|(method, path)| (method.as_str(), path.as_str())) {
        Ok(("GET" | "HEAD", "/metrics")) => match page() {
            Ok(page) => ("200 OK", page),
            Err(error) => ("503 Service Unavailable", format!("{error}\n")),
        },
        Ok(("GET" | "HEAD", _)) => ("404 Not Found", "the metrics are at /metrics\n".to_owned()),
        Ok(_) => ("405 Method Not Allowed", String::new()),
        Err(&status) => (status, String::new()),
    };
    let mut response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    if !request.is_ok_and(|(method, _)| method == "HEAD") {
        response += &body;
    }
    Timed::new(stream, TRANSFER_TIME_MAX).write_all(response.as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    io::copy(&mut Timed::new(stream, LINGER_TIME), &mut io::sink()).map(drop)
}

/// The method and the path without its query, or the status that refuses the request.
fn read_request(mut stream: Timed) -> io::Result<Result<(String, String), &'static str>> {
    let (mut bytes, mut len) = ([0; REQUEST_BYTES_MAX], 0);
    while len < bytes.len() {
        len += match stream.read(&mut bytes[len..])? {
            0 => return Ok(Err(BAD)),
            read => read,
        };
        let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..len]) {
            Ok(httparse::Status::Partial) => {}
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|path| path.split('?').next()).unwrap_or_default();
                return Ok(Ok((request.method.unwrap_or_default().to_owned(), path.to_owned())));
            }
            Err(httparse::Error::TooManyHeaders) => break,
            Err(_) => return Ok(Err(BAD)),
        }
    }
    Ok(Err(TOO_LARGE))
}

/// A socket's own timeouts are for each call, and so would let a peer trickle for ever.
struct Timed<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl<'a> Timed<'a> {
    fn new(stream: &'a TcpStream, time: Duration) -> Self {
        Self { stream, deadline: Instant::now() + time }
    }

    fn left(&self) -> io::Result<Duration> {
        self.deadline.checked_duration_since(Instant::now()).ok_or_else(|| io::ErrorKind::TimedOut.into())
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.left()?))?;
        self.stream.read(bytes)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(self.left()?))?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
