//! A thread that starts requests for others, because Windows cancels a request when the thread that started it ends.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use crate::{Error, Result};

type Job = Box<dyn FnOnce() + Send>;

/// The thread, which starts when it is first needed and ends when this is dropped.
#[derive(Default)]
pub struct IoThread(Option<(mpsc::Sender<Job>, JoinHandle<()>)>);

impl IoThread {
    /// Has the thread call `start`, and gives the result.
    pub fn run<T: Send + 'static>(
        &mut self,
        start: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (jobs, _) = match &mut self.0 {
            Some(running) => running,
            none => {
                let (jobs, queue) = mpsc::channel::<Job>();
                let thread = thread::Builder::new()
                    .name("ibal requests".into())
                    .spawn(|| queue.into_iter().for_each(|job| job()))
                    .map_err(Error::Thread)?;
                none.insert((jobs, thread))
            }
        };
        let (done, result) = mpsc::channel();
        // If the thread has gone, the job is dropped with `done`, and the wait below fails.
        let _ = jobs.send(Box::new(move || drop(done.send(start()))));
        result.recv().map_err(|gone| Error::Thread(std::io::Error::other(gone)))?
    }
}

impl Drop for IoThread {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.0.take() {
            drop(jobs);
            // A panic has been reported to the caller of `run`.
            let _ = thread.join();
        }
    }
}
