//! A proxy before an object store that loses answers and repeats requests, and a store that ignores conditions.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::own_address;

pub(crate) struct Server {
    pub(crate) address: String,
    /// How many writes have been meddled with.
    pub(crate) faults: Arc<AtomicUsize>,
}

/// The lines of a request's head, and its body.
type Request = (Vec<String>, Vec<u8>);

impl Server {
    /// One write in `every` takes effect without an answer, and the next is made twice and gets the second answer.
    pub(crate) fn lossy(target: &str, every: usize) -> Self {
        let (target, writes) = (target.to_owned(), AtomicUsize::new(0));
        Self::start(move |(head, body), faults| {
            let send = || {
                let (mut store, mut answer) = (TcpStream::connect(&target)?, Vec::new());
                store.write_all(
                    &[head.concat().as_bytes(), b"connection: close\r\n\r\n", &body].concat(),
                )?;
                store.read_to_end(&mut answer).map(|_| answer)
            };
            let turn =
                head[0].starts_with("PUT").then(|| writes.fetch_add(1, Ordering::Relaxed) % every);
            let answer = send()?;
            faults.fetch_add(usize::from(turn >= Some(every - 2)), Ordering::Relaxed);
            match turn.map(|turn| every - turn) {
                Some(2) => Ok(Vec::new()),
                Some(1) => send(),
                _ => Ok(answer),
            }
        })
    }

    /// An S3 that takes any write whose condition is in the header `ignored`.
    pub(crate) fn careless(ignored: &'static str) -> Self {
        let objects = Mutex::new(BTreeMap::<String, (usize, Vec<u8>)>::new());
        Self::start(move |(head, body), _| {
            let (mut objects, path) = (objects.lock().unwrap(), head[0].split(' ').nth(1).unwrap());
            let (version, old) = objects.get(path).cloned().unwrap_or_default();
            let is_false = |line: &String| match line.trim().split_once(": ") {
                Some((name, _)) if name == ignored => false,
                Some(("if-none-match", _)) => version > 0,
                Some(("if-match", tag)) => tag != version.to_string(),
                _ => false,
            };
            let (status, version, body) = match &head[0][..3] {
                "PUT" if head.iter().any(is_false) => (412, version, Vec::new()),
                "PUT" => {
                    objects.insert(path.into(), (version + 1, body));
                    (200, version + 1, Vec::new())
                }
                _ => (if version > 0 { 200 } else { 404 }, version, old),
            };
            let head = format!(
                "HTTP/1.1 {status} So\r\netag: {version}\r\nlast-modified: Thu, 01 Jan 2026 00:00:00 GMT\r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
                body.len()
            );
            Ok([head.into_bytes(), body].concat())
        })
    }

    fn start(
        answer: impl Fn(Request, &AtomicUsize) -> io::Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind((own_address(), 8080)).unwrap();
        let (address, faults) = (listener.local_addr().unwrap().to_string(), Arc::default());
        let (weak, answer) = (Arc::downgrade(&faults), Arc::new(answer));
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let (Some(faults), answer) = (weak.upgrade(), answer.clone()) else { return };
                std::thread::spawn(move || {
                    let request = read(&client)?;
                    client.write_all(&answer(request, &faults)?)
                });
            }
        });
        Self { address, faults }
    }
}

fn read(client: &TcpStream) -> io::Result<Request> {
    let (mut client, mut head) = (BufReader::new(client), Vec::new());
    loop {
        let mut line = String::new();
        match client.read_line(&mut line)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            2 => break,
            _ => head.push(line),
        }
    }
    let length =
        head.iter().find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    client.read_exact(&mut body).map(|()| (head, body))
}
