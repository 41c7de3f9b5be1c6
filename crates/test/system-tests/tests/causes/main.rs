//! The software adapter says why: each planted bug gives its text to the program, and at the default level to the trace.

mod refusals;
mod requests;
mod silence;

use ibal::{CompletionStatus, Connection, QpType, QueuePair, Work};
use system_tests::{Bed, Node};

const RC: QpType = QpType::ReliableConnected;

/// Two nodes with an RC QP each.
struct Scene {
    near: QueuePair,
    far: QueuePair,
    a: Node,
    b: Node,
    bed: Bed,
}

impl Scene {
    fn new() -> Self {
        Self::with(|near| near, Some)
    }

    /// Each side is connected with what its function makes of the right settings. `far` may stay in RESET.
    fn with(
        near: impl Fn(Connection) -> Connection,
        far: impl Fn(Connection) -> Option<Connection>,
    ) -> Self {
        let bed = Bed::boot();
        let (a, b) = bed.nodes();
        let scene = Self { near: a.qp(RC), far: b.qp(RC), a, b, bed };
        let ends = (scene.near.endpoint(&scene.a.port), scene.far.endpoint(&scene.b.port));
        // The fabric answers within the post, so the shortest timeout expires only where no answer comes.
        let settings =
            |local, remote| Connection { ack_timeout: 8, ..Connection::new(local, remote) };
        scene.near.connect(&near(settings(ends.0, ends.1))).unwrap();
        if let Some(settings) = far(settings(ends.1, ends.0)) {
            scene.far.connect(&settings).unwrap();
        }
        scene
    }

    /// Posts `work`, whose ID is 7 and which the trace calls `request`. It must fail for `cause`, and give one line.
    #[track_caller]
    fn assert_fails(&self, request: &str, work: Work<'_>, status: CompletionStatus, cause: &str) {
        self.near.post(work).unwrap();
        let done = self.a.expect(7, status);
        assert_eq!(
            (done.cause.unwrap().to_string(), done.qp),
            (cause.into(), Some(self.near.number()))
        );
        assert_eq!(self.near.cause().unwrap(), done.cause);
        let line = format!(
            "!ERROR!: QP {}: {request} 7 failed with {status}: {cause}",
            self.near.number()
        );
        assert_eq!(self.bed.await_line(&line), 1);
    }

    /// The line of a request that the far QP has refused.
    #[track_caller]
    fn assert_refused(&self, cause: &str) {
        assert_eq!(self.far.cause().unwrap().unwrap().to_string(), cause);
        assert_eq!(
            self.bed.await_line(&format!(
                "QP {} refuses the request at PSN 0: {cause}",
                self.far.number()
            )),
            1
        );
    }
}
