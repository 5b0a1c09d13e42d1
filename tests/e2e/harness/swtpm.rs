//! A real TPM, in software.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use super::{eventually, succeed};

/// It serves one connection at a time.
pub(crate) struct Swtpm {
    process: Child,
    folder: PathBuf,
}

pub(super) struct Link(UnixStream);

impl Swtpm {
    pub(crate) fn start(folder: PathBuf) -> Self {
        std::fs::create_dir_all(&folder).unwrap();
        let mut swtpm = Command::new("swtpm");
        swtpm.current_dir(&folder).args(
            "socket --tpm2 --tpmstate dir=. --server type=unixio,path=data --ctrl type=unixio,path=data.ctrl \
             --flags not-need-init,startup-clear --log file=log"
                .split(' '),
        );
        let this = Self { process: swtpm.spawn().unwrap(), folder };
        eventually("swtpm listens", || UnixStream::connect(this.control_socket()).ok());
        this
    }

    /// Its name for tpm2-tools and systemd.
    pub(crate) fn name(&self) -> String {
        format!("swtpm:path={}", self.folder.join("data").display())
    }

    /// Runs one of tpm2-tools, with the words of `line`.
    pub(crate) fn tool(&self, line: &str) -> String {
        let mut tool = Command::new("tpm2");
        tool.current_dir(&self.folder).env("TPM2TOOLS_TCTI", self.name());
        succeed(tool.args(line.split_whitespace()))
    }

    pub(super) fn control_socket(&self) -> PathBuf {
        self.folder.join("data.ctrl")
    }

    pub(super) fn link(&self) -> Link {
        Link(UnixStream::connect(self.folder.join("data")).unwrap())
    }
}

impl Drop for Swtpm {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

impl Link {
    pub(super) fn exchange(&mut self, command: &[u8]) -> Option<Vec<u8>> {
        self.0.write_all(command).ok()?;
        read_frame(&mut self.0)
    }

    /// With the empty password. Returns the answer's parameters, or `None` if the TPM refuses.
    pub(super) fn call(&mut self, code: u32, handles: &[u32], rest: &[u8]) -> Option<Vec<u8>> {
        let words = [&[code], handles, &[9, 0x4000_0009]].concat();
        let words = Vec::from_iter(words.into_iter().flat_map(u32::to_be_bytes));
        let size = (6 + words.len() + 5 + rest.len()) as u32;
        let answer =
            self.exchange(&[&[0x80, 2], &size.to_be_bytes()[..], &words, &[0; 5], rest].concat())?;
        (answer[6..10] == [0; 4]).then(|| answer[14..answer.len() - 5].to_vec())
    }

    /// Clears the PCRs, as a reboot does.
    pub(super) fn reset(&mut self, control_socket: &Path) {
        let (mut control, mut result) = (UnixStream::connect(control_socket).unwrap(), [1; 4]);
        control.write_all(&[0, 0, 0, 2, 0, 0, 0, 0]).unwrap();
        control.read_exact(&mut result).unwrap();
        let started = self.exchange(&[0x80, 1, 0, 0, 0, 12, 0, 0, 1, 0x44, 0, 0]).unwrap();
        assert_eq!((result, &started[6..]), ([0; 4], &[0; 4][..]));
    }
}

/// A command or an answer.
pub(super) fn read_frame(from: &mut impl Read) -> Option<Vec<u8>> {
    let mut frame = vec![0; 6];
    from.read_exact(&mut frame).ok()?;
    frame.resize(u32::from_be_bytes(frame[2..].try_into().unwrap()) as usize, 0);
    from.read_exact(&mut frame[6..]).ok().map(|()| frame)
}
