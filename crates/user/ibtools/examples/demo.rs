//! Loads the driver that `$IBBUS_SYS` names, shows it at work, and unloads it.

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use ibal::{AvAttr, Instance, PortNumber, QpType};
use ibtools::ibctl::Script;

fn heading(text: &str) -> Result<()> {
    Ok(writeln!(stdout(), "\n== {text} ==")?)
}

fn ibctl(instance: &Instance, command: &str) -> Result<()> {
    writeln!(stdout(), "$ ibctl {command}")?;
    Script::parse(command.split(' '))?.run(instance, &mut stdout())
}

fn cascade(instance: &Instance) -> Result<()> {
    let adapter = instance.first_adapter()?;
    let (pd, cq) = (adapter.alloc_pd()?, adapter.create_cq(64)?);
    let qp = pd.qp(QpType::ReliableConnected, &cq).create()?;
    let _datagram_qp = pd.qp(QpType::UnreliableDatagram, &cq).create()?;
    let _av =
        pd.create_av(&AvAttr::new(PortNumber::FIRST, adapter.port(PortNumber::FIRST)?.attr.lid))?;
    heading("Objects: a PD and a CQ, with two QPs and an AV")?;
    ibctl(instance, "objects")?;

    heading("Objects after destroying the PD, which takes all that is in it")?;
    pd.destroy()?;
    ibctl(instance, "objects")?;
    match qp.query() {
        Ok(_) => anyhow::bail!("a QP outlived its PD"),
        Err(error) => writeln!(stdout(), "An old handle is refused: {error}")?,
    }
    Ok(())
}

fn show(instance: &Instance) -> Result<()> {
    heading("Adapters and ports")?;
    writeln!(stdout(), "$ vstat")?;
    ibtools::vstat::run(instance, &Default::default(), false, &mut stdout())?;

    heading("PnP events: what exists, and then a cable pulled and put back")?;
    ibctl(instance, "watch --count 4 then port down 2 then port up 2")?;

    cascade(instance)?;

    heading("Latency, over a connection that the connection manager makes and ends")?;
    ibctl(instance, "pingpong --cm")?;
    heading("Bandwidth")?;
    ibctl(instance, "bw")?;
    heading("The same data through a switch that misbehaves")?;
    ibctl(
        instance,
        "faults --loss 5 --duplicate 5 --reorder 5 then bw --size 8K --iters 200 then faults",
    )
}

#[cfg(windows)]
fn tour() -> Result<()> {
    show(&Instance::open()?)
}

#[cfg(not(windows))]
fn tour() -> Result<()> {
    let machine = ibtools::DriverOptions::default().boot()?;
    writeln!(
        stdout(),
        "Loaded {} into the testbed, and started root\\ibbus.",
        std::env::var("IBBUS_SYS")?
    )?;
    show(&Instance::open_in(&machine.spawn(ibal::testbed::Account::Administrator))?)?;

    heading("Unload")?;
    let (allocations, report) = (machine.counters().allocations, machine.shutdown());
    anyhow::ensure!(report.is_clean(), "the driver broke the kernel's rules:\n{report}");
    writeln!(stdout(), "Clean unload: no violation, and no leak among {allocations} allocations.")?;
    Ok(())
}

fn main() -> ExitCode {
    ibtools::exit_code(tour())
}
