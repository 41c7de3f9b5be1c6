//! A program in strict mode that registers three regions. Its argument says how it ends.

use std::sync::mpsc;
use std::time::Duration;

use ibal::{Access, Instance, Result, Strict};

fn main() -> Result<()> {
    let ending = std::env::args().nth(1).unwrap_or_default();
    let adapter = Instance::open()?.first_adapter()?;
    adapter.set_strict(Some(Strict::default()))?;
    let pd = adapter.alloc_pd()?;
    let regions: Vec<_> =
        (0..3).map(|_| pd.register(64, Access::empty())).collect::<Result<_>>()?;
    match &*ending {
        "drop" => drop(regions),
        "forget" => std::mem::forget(regions),
        "exit" => {
            // The exit meets one thread that waits in the driver, and one that keeps calling it.
            let (cq, (started, start)) = (adapter.create_cq(1)?, mpsc::channel());
            std::thread::spawn(move || cq.wait(Duration::from_secs(60)).unwrap());
            std::thread::spawn(move || {
                for _ in 0..1_000_000 {
                    _ = started.send(adapter.query().unwrap().ports.len());
                }
            });
            start.iter().take(100).count();
            std::process::exit(7)
        }
        _ => panic!("expected `drop`, `forget` or `exit`"),
    }
    Ok(())
}
