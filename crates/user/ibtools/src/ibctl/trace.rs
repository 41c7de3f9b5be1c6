//! `ibctl trace`.

use std::time::Duration;

use anyhow::Result;
use ibal::diagnostics::{Cursor, TraceState, text};
use serde_json::json;

use super::{Context, Follower, Limit};
use crate::parse;

/// Bounds one reading, since the driver may add lines faster than they are read. Its ring holds far fewer.
const MAX_PAGES: usize = 1024;

#[derive(clap::Args)]
pub struct Options {
    /// Record up to this level: 0 none, 1 critical, 2 error, 3 warning, 4 information, 5 verbose
    #[arg(long, value_parser = parse::trace::level)]
    level: Option<u32>,
    /// Record these subsystems: names such as CM,QP or ALL, or a mask in hexadecimal
    #[arg(long, value_parser = parse::trace::flags)]
    flags: Option<u32>,
    /// Keep printing new lines
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    pub limit: Limit,
}

/// Prints the lines that the driver still has, unless all that is asked for is a change of settings.
pub fn run(context: &mut Context<'_>, options: &Options) -> Result<Option<Box<dyn Follower>>> {
    context.instance.control_trace(options.level, options.flags)?;
    let mut reader = Reader(Cursor::default());
    if options.follow || options.limit.seconds.is_some() {
        return Ok(Some(Box::new(reader)));
    }
    if options.level.is_none() && options.flags.is_none() {
        reader.follow(context, Duration::ZERO)?;
    }
    let TraceState { level, flags, written, printed, dropped, suppressed } =
        context.instance.control_trace(None, None)?;
    context.line(
        format_args!("level {level}, flags {flags:#x}: {written} written, {printed} printed, {dropped} dropped, {suppressed} suppressed"),
        json!({"level": level, "flags": flags, "written": written, "printed": printed, "dropped": dropped, "suppressed": suppressed}),
    )?;
    Ok(None)
}

struct Reader(Cursor);

impl Follower for Reader {
    fn follow(&mut self, context: &mut Context<'_>, timeout: Duration) -> Result<bool> {
        std::thread::sleep(timeout);
        for _ in 0..MAX_PAGES {
            let (records, more) = context.instance.trace(&mut self.0)?;
            for record in records {
                let (time, line) = (Duration::from_nanos(record.time_ns), text(&record.text));
                let line = line.trim_end();
                context.line(
                    format_args!("{:>6}.{:06} {line}", time.as_secs(), time.subsec_micros()),
                    json!({"time_ns": record.time_ns, "processor": record.processor, "level": record.level, "text": line}),
                )?;
            }
            if !more {
                break;
            }
        }
        Ok(true)
    }
}
