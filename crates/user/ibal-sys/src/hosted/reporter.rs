//! Sends `ibctl run` the machine's packets and violations as they come, since the program may be killed at any time.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use iba::Guid;
use ibal_abi::diagnostics::{ReadCapture, ReadCaptureOut, StartCapture, StartCaptureIn};
use testbed::Machine;
use zerocopy::{FromBytes, IntoBytes};

use crate::channel::{Channel, Frame, Kind};
use crate::{Error, File, Result, lock, os};

const READ_SIZE: usize = 256 << 10;
/// Traffic could keep a capture from ever being empty. This many reads take more than the driver holds.
const MAX_READS: usize = 128;
const PAUSE_WITH_CAPTURE: Duration = Duration::from_millis(1);
const PAUSE: Duration = Duration::from_millis(100);

struct Capture {
    file: File,
    handle: u64,
    buffer: Vec<u8>,
    lost: u64,
}

pub struct Reporter {
    run: Channel,
    machine: Arc<Machine>,
    capture: Option<Capture>,
    violations_sent: usize,
}

impl Reporter {
    /// Starts the thread, and a capture of the adapter if one is given.
    pub fn start(
        run: Channel,
        machine: &Arc<Machine>,
        capture: Option<(File, Guid)>,
    ) -> Result<Arc<Mutex<Self>>> {
        let capture = capture.map(|(file, adapter)| Capture::start(file, adapter)).transpose()?;
        let pause = if capture.is_some() { PAUSE_WITH_CAPTURE } else { PAUSE };
        let this = Self { run, machine: machine.clone(), capture, violations_sent: 0 };
        let this = Arc::new(Mutex::new(this));
        let weak = Arc::downgrade(&this);
        let report = move || {
            os::exit::take_part();
            while weak.upgrade().map(|this| lock(&this).report()).is_some() {
                thread::sleep(pause);
            }
        };
        let spawned = testbed::spawn_without_signals("ibal reporter", report);
        spawned.map_err(|cause| Error::Machine(format!("cannot start a thread: {cause}")))?;
        Ok(this)
    }

    /// Sends what is new. The program goes on even if `run` has gone.
    pub fn report(&mut self) {
        for violation in self.machine.violations().iter().skip(self.violations_sent) {
            self.violations_sent += 1;
            _ = self.run.send(Kind::Violation, [0; 3], violation.to_string().as_bytes());
        }
        if self.capture.as_mut().is_some_and(|capture| capture.forward(&self.run).is_none()) {
            self.capture = None;
        }
    }

    /// Sends the last packets.
    pub fn end_capture(&mut self) {
        self.capture.take().and_then(|mut capture| capture.forward(&self.run));
    }
}

impl Capture {
    fn start(file: File, adapter: Guid) -> Result<Self> {
        let h_ca = file.open_ca(adapter, 0)?;
        let handle = file.verb::<StartCapture>(&StartCaptureIn { h_ca })?.h_capture;
        Ok(Self { file, handle, buffer: vec![0; READ_SIZE], lost: 0 })
    }

    /// `None` if the adapter or `run` has gone.
    fn forward(&mut self, run: &Channel) -> Option<()> {
        const { assert!(READ_SIZE <= Frame::MAX_BYTES) };
        for _ in 0..MAX_READS {
            let read = self.file.bytes::<ReadCapture>(self.handle.as_bytes(), &mut self.buffer);
            let (head, rest) =
                ReadCaptureOut::read_from_prefix(self.buffer.get(..read.ok()?)?).ok()?;
            let records = rest.get(..head.length as usize).filter(|_| head.status == 0)?;
            let lost = head.lost.saturating_sub(std::mem::replace(&mut self.lost, head.lost));
            if records.is_empty() && lost == 0 {
                break;
            }
            run.send(Kind::Packets, [lost, 0, 0], records).ok()?;
        }
        Some(())
    }
}
