//! A Windows program on `ibal`. It makes and destroys each kind of object, takes PnP events by
//! overlapped requests, and at last has the device removed under itself by the command in its
//! arguments.

use std::process::Command;
use std::time::Duration;

use ibal::{Adapter, AvAttr, Error, Instance, PnpClass, PnpEvent, PnpWatch, QpType, Result};

const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result<()> {
    let instance = Instance::open()?;
    let adapter = instance.first_adapter()?;
    objects(&instance, &adapter)?;
    port_events(&instance, &adapter)?;
    removal(&instance, &adapter)
}

fn objects(instance: &Instance, adapter: &Adapter) -> Result<()> {
    let port = adapter.query()?.ports[0].attr.number;
    let route = AvAttr::new(port, 7);
    let (pd, cq) = (adapter.alloc_pd()?, adapter.create_cq(16)?);
    let (qp, av) = (pd.qp(QpType::UnreliableDatagram, &cq).create()?, pd.create_av(&route)?);
    assert!(cq.size()? >= 16);
    assert_eq!(av.query()?.dlid, 7);
    qp.activate(port, 1)?;
    assert_eq!(qp.query()?.qkey, 1);
    let all = instance.objects()?.len();
    drop((av, qp));
    cq.destroy()?;
    pd.destroy()?;
    assert_eq!(instance.objects()?.len(), all - 4);
    println!("made and destroyed a PD, a CQ, a QP and an AV");
    Ok(())
}

fn await_event(watch: &mut PnpWatch, event: PnpEvent) -> Result<()> {
    while watch.next(PATIENCE)?.unwrap_or_else(|| panic!("no {event}")).event != event {}
    println!("{event}");
    Ok(())
}

/// A watch whose request is pended in the driver.
fn idle_watch(instance: &Instance, class: PnpClass) -> Result<PnpWatch> {
    let mut watch = instance.watch(class)?;
    await_event(&mut watch, PnpEvent::RegComplete)?;
    assert!(watch.next(Duration::ZERO)?.is_none());
    Ok(watch)
}

fn port_events(instance: &Instance, adapter: &Adapter) -> Result<()> {
    let mut watch = idle_watch(instance, PnpClass::Port)?;
    let port = adapter.query()?.ports[1].attr.guid;
    instance.set_link(port, false)?;
    await_event(&mut watch, PnpEvent::PortDown)?;
    instance.set_link(port, true)?;
    await_event(&mut watch, PnpEvent::PortActive)
}

fn removal(instance: &Instance, adapter: &Adapter) -> Result<()> {
    let (mut watch, pd) = (idle_watch(instance, PnpClass::Ca)?, adapter.alloc_pd()?);
    let command: Vec<String> = std::env::args().skip(1).collect();
    let removed = Command::new(&command[0]).args(&command[1..]).status();
    assert!(removed.is_ok_and(|status| status.success()), "{command:?} failed");
    await_event(&mut watch, PnpEvent::CaRemove)?;
    assert!(adapter.alloc_pd().is_err());
    assert!(matches!(Instance::open(), Err(Error::NotLoaded)));
    pd.destroy()
}
