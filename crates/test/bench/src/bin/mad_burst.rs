//! The processor time of DPCs while thousands of MADs arrive and time out together, in the driver that
//! `$IBBUS_SYS` names.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bench::{Trials, report};
use ibal::mad::{Class, Header, Mad, Method};
use ibal::{Claim, CompletionStatus, Interface, MadAddress, MadEvent, MadMode, OutgoingMad};
use system_tests::{Bed, Node, PATIENCE};

const TRIALS: usize = 9;
const REQUESTS: u64 = 3000;
const CLASS: Class = Class(0x0C);

/// The microseconds of each DPC, shortest first.
fn burst() -> Result<Vec<f64>> {
    let bed = Bed::with(|config| config.measure_dpcs());
    let (a, b) = bed.nodes();
    let open = |node: &Node, claim| {
        node.adapter.mad_service(node.port.attr.number, Interface::General, MadMode::Default, claim)
    };
    let client = open(&a, None)?;
    let _silent_server = open(&b, Some(Claim::new(CLASS, 1, &[Method::GET])))?;
    let mut request = Mad { header: Header::new(CLASS, 1, Method::GET, 0x10), ..Mad::default() };
    let to = MadAddress::general(b.port.attr.lid);

    // The later a send, the shorter its wait, so that all end at about the same time.
    let end = Instant::now() + Duration::from_secs(1);
    for id in 0..REQUESTS {
        request.header.transaction_id.set(id);
        let wait = end.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
        client.send(OutgoingMad::new(&request, to).awaiting(wait, 1))?;
    }
    for _ in 0..REQUESTS {
        let event = client.next(PATIENCE)?;
        let timed_out = matches!(
            event,
            Some(MadEvent::Finished { status: CompletionStatus::TimeoutRetryErr, .. })
        );
        ensure!(timed_out, "a request has not timed out: {event:?}");
    }

    let mut times = bed.take_dpc_times();
    ensure!(times.len() >= 100, "{} DPCs are too few for a 99th percentile", times.len());
    times.sort_unstable();
    eprintln!("{} DPCs: median {:?}", times.len(), times[times.len() / 2]);
    Ok(times.iter().map(|time| time.as_secs_f64() * 1e6).collect())
}

fn main() -> Result<()> {
    let trials = (0..TRIALS).map(|_| burst()).collect::<Result<Vec<_>>>()?;
    let percentile = |percent: usize| {
        Trials::from_iter(
            trials.iter().map(|times| times[(times.len() * percent).div_ceil(100) - 1]),
        )
    };
    report("mad_dpc_p99_us", percentile(99));
    report("mad_dpc_max_us", percentile(100));
    Ok(())
}
