//! Reaching the driver, and running a tool on it.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ibal::Instance;

#[cfg(not(windows))]
use crate::settings;
use crate::{exit_code, stop};

/// Windows has its one installed driver, so there is nothing to choose.
#[cfg(windows)]
#[derive(clap::Args, Default)]
#[command(about = None, long_about = None)]
pub struct DriverOptions {}

/// Which driver file the testbed loads, and how.
#[cfg(not(windows))]
#[derive(clap::Args, Default)]
#[command(about = None, long_about = None, next_help_heading = "Testbed")]
pub struct DriverOptions {
    /// The ibbus.sys to load [default: $IBBUS_SYS]
    #[arg(long, value_name = "PATH")]
    driver: Option<std::path::PathBuf>,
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

impl DriverOptions {
    /// Runs a tool with standard output, and reports its error on standard error. A process calls this once,
    /// before it has other threads.
    pub fn run(&self, tool: impl FnOnce(&Instance, &mut dyn Write) -> Result<()>) -> ExitCode {
        let run = || self.with_instance(|instance| tool(instance, &mut io::stdout()));
        exit_code(stop::on_ctrl_c().and_then(|()| run()))
    }
}

#[cfg(windows)]
impl DriverOptions {
    pub(crate) fn merge(&mut self, _later: Self) {}

    fn with_instance(&self, tool: impl FnOnce(&Instance) -> Result<()>) -> Result<()> {
        tool(&Instance::open()?)
    }
}

#[cfg(not(windows))]
impl DriverOptions {
    /// Adds the options that were given later on the same command line.
    pub(crate) fn merge(&mut self, later: Self) {
        self.driver = later.driver.or(self.driver.take());
        self.set.extend(later.set);
        self.set_string.extend(later.set_string);
        self.no_debugger |= later.no_debugger;
    }

    /// Loads the driver and starts its device. Fails if the driver has not taken every setting.
    pub fn boot(&self) -> Result<ibal::testbed::Machine> {
        use anyhow::Context;
        use ibal::testbed::{Config, Machine};

        let path = self.driver.clone().or_else(|| std::env::var_os("IBBUS_SYS").map(Into::into)).context(
            "no driver to load; give --driver PATH or set IBBUS_SYS (`cargo xtask build` makes target/package/ibbus.sys)",
        )?;
        let (sender, queries) = std::sync::mpsc::channel();
        let config = Config::new(&path).echo(!self.no_debugger).report_registry_queries(sender);
        let config =
            self.set.iter().fold(config, |config, (name, value)| config.dword(name, *value));
        let config =
            self.set_string.iter().fold(config, |config, (name, text)| config.string(name, text));
        let machine = Machine::boot(&config).map_err(|cause| ibal::Error::Boot(path, cause))?;
        let numbers = self.set.iter().map(|(name, _)| &**name);
        let names = numbers.chain(self.set_string.iter().map(|(name, _)| &**name));
        settings::check(names, queries.try_iter().collect(), &machine.debugger_output())?;
        Ok(machine)
    }

    fn with_instance(&self, tool: impl FnOnce(&Instance) -> Result<()>) -> Result<()> {
        let machine = self.boot()?;
        let result =
            tool(&Instance::open_in(&machine.spawn(ibal::testbed::Account::Administrator))?);
        let report = machine.shutdown();
        anyhow::ensure!(report.is_clean(), "the driver broke the kernel's rules:\n{report}");
        result
    }
}
