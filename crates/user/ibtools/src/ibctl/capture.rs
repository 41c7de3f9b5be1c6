//! `ibctl capture`: a pcap file of ERF records, the form in which Wireshark reads InfiniBand.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, ensure};
use ibal::{Capture, CapturedPacket};
use serde_json::json;

use super::fabric::on_software_adapter;
use super::{Context, Follower, Limit};
use crate::stop::{self, Stopped};

const PCAP_NANOSECOND_MAGIC: u32 = 0xA1B2_3C4D;
const PCAP_VERSION: u32 = 2 | 4 << 16;
const LINK_TYPE_ERF: u32 = 197;
const ERF_TYPE_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 4;
const ERF_HEADER_SIZE: u16 = 16;

/// How long the driver's buffer is left to fill once it has been emptied.
const IDLE: Duration = Duration::from_millis(1);

#[derive(clap::Args)]
pub struct Options {
    /// The pcap file to write, or - for standard output
    file: PathBuf,
    #[command(flatten)]
    pub limit: Limit,
}

impl Options {
    /// Whether the packets go to standard output.
    pub fn is_streamed(&self) -> bool {
        self.file == Path::new("-") || is_standard_output(&self.file)
    }
}

/// Standard output has many names, such as `/dev/stdout`, `/dev/fd/1` and that of a file behind `>`.
#[cfg(unix)]
fn is_standard_output(path: &Path) -> bool {
    use nix::sys::stat::{FileStat, fstat, stat};
    let identity = |file: FileStat| (file.st_dev, file.st_ino);
    path != Path::new("/dev/null")
        && stat(path).is_ok_and(|file| fstat(io::stdout()).map(identity) == Ok(identity(file)))
}

#[cfg(windows)]
fn is_standard_output(path: &Path) -> bool {
    path == Path::new("/dev/stdout")
}

/// Where the packets go.
enum Sink {
    File(File),
    StandardOutput,
}

impl Sink {
    /// Passes on whole records, so that a reader has each at once and a file is always complete.
    /// Returns false if the reader of a pipe has left.
    fn write(&mut self, records: &[u8]) -> io::Result<bool> {
        let written = match self {
            Self::File(file) => file.write_all(records),
            Self::StandardOutput => {
                io::stdout().write_all(records).and_then(|()| io::stdout().flush())
            }
        };
        match written {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                if let Self::StandardOutput = self {
                    stop::request(Stopped::ReaderLeft);
                }
                Ok(false)
            }
            written => written.map(|()| true),
        }
    }
}

struct Recorder {
    /// The file as the user gave it, and as the closing line names it.
    path: PathBuf,
    name: String,
    /// Dropped to stop the thread.
    stop: Sender<()>,
    /// Gives how many packets were written and how many were lost.
    thread: JoinHandle<Result<(u64, u64)>>,
}

pub fn start(context: &mut Context<'_>, options: &Options) -> Result<Box<dyn Follower>> {
    // The capture starts first, so that a refusal leaves an existing file alone.
    let capture = on_software_adapter(context.instance, ibal::Adapter::capture)?;
    let epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let path = options.file.clone();
    let (name, sink) = if options.is_streamed() {
        ensure!(
            !io::stdout().is_terminal(),
            "packets are not for a terminal; add `| tshark -r -`, or name a file"
        );
        ("standard output".to_owned(), Ok(Sink::StandardOutput))
    } else {
        (path.display().to_string(), File::create(&path).map(Sink::File))
    };
    let header = [PCAP_NANOSECOND_MAGIC, PCAP_VERSION, 0, 0, u16::MAX.into(), LINK_TYPE_ERF]
        .map(u32::to_le_bytes);
    let sink = sink.and_then(|mut sink| sink.write(header.as_flattened()).map(|_| sink));
    let sink = sink.with_context(|| format!("cannot write {name}"))?;
    let (stop, stopped) = mpsc::channel();
    let thread = thread::Builder::new().spawn(move || record(capture, sink, epoch, &stopped))?;
    Ok(Box::new(Recorder { path, name, stop, thread }))
}

fn record(
    mut capture: Capture,
    mut sink: Sink,
    epoch: Duration,
    stopped: &Receiver<()>,
) -> Result<(u64, u64)> {
    // After the stop, traffic from elsewhere could keep the buffer from ever emptying.
    let (mut reads_after_stop, mut is_stopped) = (0..1024, false);
    let (mut written, mut records) = (0, Vec::new());
    loop {
        let packets = capture.read()?;
        records.clear();
        for packet in &packets {
            append_record(&mut records, packet, epoch);
        }
        if !sink.write(&records)? {
            break;
        }
        written += packets.len() as u64;
        let is_empty = packets.is_empty();
        if is_stopped && (is_empty || reads_after_stop.next().is_none()) {
            break;
        }
        is_stopped = stopped.recv_timeout(if is_empty { IDLE } else { Duration::ZERO })
            != Err(RecvTimeoutError::Timeout);
    }
    Ok((written, capture.lost()))
}

fn append_record(records: &mut Vec<u8>, packet: &CapturedPacket<'_>, epoch: Duration) {
    let time = epoch + packet.time;
    let (seconds, nanoseconds) = (time.as_secs() as u32, time.subsec_nanos());
    let wire_length = packet.bytes.len() as u16;
    let length = wire_length + ERF_HEADER_SIZE;
    records.extend(
        [seconds, nanoseconds, length.into(), length.into()].map(u32::to_le_bytes).as_flattened(),
    );

    let fraction = ((u64::from(nanoseconds) << 32) / 1_000_000_000) as u32;
    records.extend([fraction, seconds].map(u32::to_le_bytes).as_flattened());
    records.extend([ERF_TYPE_INFINIBAND, ERF_VARYING_LENGTH]);
    records.extend(
        [length, packet.lost.try_into().unwrap_or(u16::MAX), wire_length]
            .map(u16::to_be_bytes)
            .as_flattened(),
    );
    records.extend(packet.bytes);
}

impl Follower for Recorder {
    fn follow(&mut self, _: &mut Context<'_>, timeout: Duration) -> Result<bool> {
        thread::sleep(timeout);
        Ok(!self.thread.is_finished())
    }

    fn finish(self: Box<Self>, context: &mut Context<'_>) -> Result<()> {
        let Self { path, name, stop, thread } = *self;
        drop(stop);
        let result = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let (packets, lost) =
            result.with_context(|| format!("the capture to {name} ended early"))?;
        context.line(
            format_args!("wrote {packets} packets to {name}; {lost} came too fast to capture"),
            json!({"file": path.to_string_lossy(), "packets": packets, "lost": lost}),
        )
    }
}
