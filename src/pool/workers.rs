//! Worker threads for blocking jobs: connection attempts and health checks.

use std::io;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use parking_lot::Mutex;

/// A worker exits after being idle for this long.
const WORKER_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// Starts each job immediately on an idle or new thread, so that a stalled job delays no other.
pub(super) struct Workers<J> {
    /// A rendezvous channel: `try_send` succeeds only if a worker is idle.
    jobs: Mutex<Option<Sender<J>>>,
    receiver: Receiver<J>,
    work: fn(J),
}

impl<J: Send + 'static> Workers<J> {
    pub(super) fn new(work: fn(J)) -> Workers<J> {
        let (jobs, receiver) = bounded(0);
        Workers { jobs: Mutex::new(Some(jobs)), receiver, work }
    }

    /// Returns `job` with the error if no thread can be spawned.
    pub(super) fn start(&self, job: J) -> Result<(), (J, io::Error)> {
        let unsent = match &*self.jobs.lock() {
            Some(jobs) => jobs.try_send(job).err().map(|error| error.into_inner()),
            None => Some(job),
        };
        let Some(job) = unsent else { return Ok(()) };

        let (first_job, first) = bounded(1);
        let (receiver, work) = (self.receiver.clone(), self.work);
        let spawned = thread::Builder::new().name("millpond-worker".into()).spawn(move || {
            let later = std::iter::from_fn(|| receiver.recv_timeout(WORKER_IDLE_TIMEOUT).ok());
            first.recv().into_iter().chain(later).for_each(work);
        });
        match spawned {
            Ok(_) => first_job.send(job).map_err(|lost| (lost.0, io::ErrorKind::BrokenPipe.into())),
            Err(error) => Err((job, error)),
        }
    }

    /// Stops idle workers immediately, and busy workers after their current job.
    pub(super) fn stop(&self) {
        self.jobs.lock().take();
    }
}
