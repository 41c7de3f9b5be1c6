//! Stands in for `wdk-build`, which compiles only on Windows, and for the logging crates that come
//! with it. It has just the calls that the build scripts of `wdk-alloc` and `wdk-panic` make.

pub type ConfigError = std::convert::Infallible;

pub fn configure_wdk_library_build() -> Result<(), ConfigError> {
    println!("cargo::rustc-cfg=driver_model__driver_type=\"KMDF\"");
    Ok(())
}

pub struct Logger;

pub fn fmt() -> Logger {
    Logger
}

impl Logger {
    pub fn pretty(self) -> Self {
        self
    }

    pub fn init(self) {}
}
