//! The machines that a tool can use on Linux.

use std::env;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use ibal::Instance;
use ibal::testbed::net::{Interface, Network};
use ibal::testbed::{Account, Machine, Report};
use ibal_sys::hosted::{Hosted, Plan, Value};

use super::has_ended;
use super::settings::{self, blame_options};
use crate::exit::Usage;
use crate::parse;

/// Which machine a tool uses, and how the testbed boots it.
#[derive(clap::Args, Default)]
#[command(about = None, long_about = None, next_help_heading = "Testbed")]
pub struct DriverOptions {
    /// Use the machine of the program that `ibctl run` has given this address
    #[arg(long, value_name = "ADDRESS", value_parser = parse::address)]
    attach: Option<Ipv4Addr>,
    /// The ibbus.sys to load [default: $IBBUS_SYS, or the one installed with this program]
    #[arg(long, value_name = "PATH")]
    driver: Option<PathBuf>,
    /// Give the driver a DWORD registry value
    #[arg(long, value_name = "NAME=NUMBER", value_parser = settings::named_number)]
    set: Vec<(String, u32)>,
    /// Give the driver a string registry value
    #[arg(long, value_name = "NAME=TEXT", value_parser = settings::named_text)]
    set_string: Vec<(String, String)>,
    /// Keep the driver's debugger output off standard error
    #[arg(long)]
    no_debugger: bool,
}

/// Where a tool's machine is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// In the tool, with no way in or out.
    ThrowAway,
    /// In the tool, with the RoCE port that `ibctl run` has planned.
    Hosted,
    /// In the program that has this address.
    Attached(Ipv4Addr),
}

/// `../lib/ibbus` from this program, where an installation has the driver and the verbs libraries.
pub fn library_folder() -> Option<PathBuf> {
    Some(env::current_exe().ok()?.parent()?.parent()?.join("lib/ibbus"))
}

fn ensure_clean(report: &Report) -> Result<()> {
    ensure!(report.is_clean(), "the driver broke the kernel's rules:\n{report}");
    Ok(())
}

impl DriverOptions {
    /// Adds the options that were given later on the same command line.
    pub(crate) fn merge(&mut self, later: Self) {
        self.attach = later.attach.or(self.attach);
        self.driver = later.driver.or(self.driver.take());
        self.set.extend(later.set);
        self.set_string.extend(later.set_string);
        self.no_debugger |= later.no_debugger;
    }

    pub(crate) fn reach(&self) -> Reach {
        let own = if Plan::has_address_in_environment() { Reach::Hosted } else { Reach::ThrowAway };
        self.attach.map_or(own, Reach::Attached)
    }

    fn path(&self) -> Result<PathBuf> {
        let named = env::var_os("IBBUS_SYS").filter(|path| !path.is_empty());
        let beside = || Some(env::current_exe().ok()?.with_file_name("ibbus.sys"));
        let installed = || Some(library_folder()?.join("ibbus.sys"));
        let found = || [beside(), installed()].into_iter().flatten().find(|path| path.exists());
        self.driver.clone().or(named.map(Into::into)).or_else(found).context(
            "no driver to load; give --driver PATH or set IBBUS_SYS, or use the tools that \
             `cargo xtask build` leaves in target/bin, beside ibbus.sys",
        )
    }

    fn values(&self) -> impl Iterator<Item = (String, Value)> {
        let numbers = self.set.iter().map(|(name, it)| (name.clone(), Value::Number(*it)));
        let texts = self.set_string.iter().cloned().map(|(name, it)| (name, Value::Text(it)));
        numbers.chain(texts)
    }

    /// Adds these options to a plan.
    fn amend(&self, mut plan: Plan) -> Result<Plan> {
        let sets_address = self.values().any(|(name, _)| name.eq_ignore_ascii_case("RoceAddress"));
        let advice = "give the address with `ibctl run --address`";
        ensure!(!sets_address || plan.address.is_none(), Usage(advice.into()));
        plan.values.extend(self.values());
        plan.echo &= !self.no_debugger;
        Ok(plan)
    }

    /// The tool's own machine.
    fn plan(&self) -> Result<Plan> {
        self.amend(Plan::from_environment(Some(self.path()?)).map_err(blame_options)?)
    }

    /// Loads the driver and starts its device. Fails if the driver has not taken every setting.
    pub fn boot(&self) -> Result<Machine> {
        self.plan()?.boot_alone().map_err(blame_options)
    }

    /// The machine for a program of `ibctl run`. Its settings are tried on one that has no way out.
    pub(crate) fn plan_for_program(&self, address: Ipv4Addr) -> Result<Plan> {
        ensure!(self.attach.is_none(), Usage("`run` makes a machine, and cannot --attach".into()));
        // The program may change its folder.
        let driver = std::path::absolute(self.path()?)?;
        ensure!(driver.is_file(), "cannot load {}: there is no such file", driver.display());
        let plan =
            Plan { driver, address: Some(address), values: vec![], capture: false, echo: true };
        let plan = self.amend(plan)?;
        if !plan.values.is_empty() {
            let trial = Plan { echo: false, ..plan.clone() };
            let machine = trial.boot_on(address, Interface::on(&Network::new(), address, 32));
            ensure_clean(&machine.map_err(blame_options)?.shutdown())?;
        }
        Ok(plan)
    }

    pub(super) fn with_instance(&self, tool: impl FnOnce(&Instance) -> Result<()>) -> Result<()> {
        match self.reach() {
            Reach::ThrowAway => {
                let machine = self.boot()?;
                let result = tool(&Instance::open_in(&machine.spawn(Account::Administrator))?);
                ensure_clean(&machine.shutdown()).and(result)
            }
            Reach::Hosted => {
                let plan = self.plan()?;
                let hosted = Hosted::get_or_boot(|| Ok(plan)).map_err(blame_options)?;
                let result = tool(&Instance::open()?);
                ensure_clean(&hosted.shutdown()).and(result)
            }
            Reach::Attached(address) => {
                let advice = "that machine has booted; give --driver and --set to its `ibctl run`";
                ensure!(self.driver.is_none() && self.values().count() == 0, Usage(advice.into()));
                match Instance::attach(address).map_err(Into::into).and_then(|it| tool(&it)) {
                    Err(error) if has_ended(&error) => bail!("the machine on {address} has ended"),
                    result => result,
                }
            }
        }
    }
}
