//! `ibctl usage`, `ibctl leaks`, `ibctl drops` and `ibctl budget`.

use std::cmp::Reverse;

use anyhow::Result;
use ibal::Guid;
use ibal::diagnostics::{BudgetRecord, DropCause, UsageRecord, text};
use serde_json::{Value, json};

use super::Context;
use crate::table;

const BAR_WIDTH: u64 = 40;

pub fn usage(context: &mut Context<'_>) -> Result<()> {
    let (records, json) = (context.instance.usage()?, context.json);
    let size = |bytes: u64| match json {
        true => bytes.into(),
        false => format!("{:.1}", bytes as f64 / f64::from(1 << 20)).into(),
    };
    let objects: u64 = records.iter().map(|record| record.objects).sum();
    let row = |record: &UsageRecord| {
        let (process, state, objects) = match (record.process, record.has_exited) {
            (0, _) => (if json { Value::Null } else { "all".into() }, "total", objects),
            (id, 0) => (id.into(), "running", record.objects),
            (id, _) => (id.into(), "exited", record.objects),
        };
        let (queue, locked) = (size(record.queue_bytes), size(record.locked_bytes));
        let (max_queue, max_locked) = (size(record.max_queue_bytes), size(record.max_locked_bytes));
        [process, state.into(), objects.into(), queue, max_queue, locked, max_locked]
    };
    let columns = [
        ("process", "process"),
        ("state", "state"),
        ("objects", "objects"),
        ("queue_bytes", "non-paged[MiB]"),
        ("max_queue_bytes", "limit[MiB]"),
        ("locked_bytes", "locked[MiB]"),
        ("max_locked_bytes", "limit[MiB]"),
    ];
    table::write(context.out, json, columns, &Vec::from_iter(records.iter().map(row)))?;
    Ok(())
}

pub fn leaks(context: &mut Context<'_>) -> Result<()> {
    let mut sites = context.instance.allocation_sites()?;
    sites.sort_by_key(|site| Reverse(site.bytes));
    let rows: Vec<_> = sites
        .iter()
        .map(|site| {
            [
                site.bytes.into(),
                site.blocks.into(),
                text(&site.tag).into(),
                format!("{}:{}", text(&site.file), site.line).into(),
            ]
        })
        .collect();
    let columns = [("bytes", "bytes"), ("blocks", "blocks"), ("tag", "tag"), ("site", "site")];
    table::write(context.out, context.json, columns, &rows)?;
    if !context.json {
        let (bytes, blocks) =
            sites.iter().fold((0, 0), |sum, site| (sum.0 + site.bytes, sum.1 + site.blocks));
        writeln!(context.out, "{bytes} bytes live in {blocks} blocks from {} sites", sites.len())?;
    }
    Ok(())
}

pub fn drops(context: &mut Context<'_>) -> Result<()> {
    let drops = context.instance.dropped_mads()?;
    if drops.is_empty() && !context.json {
        return Ok(writeln!(context.out, "no management datagram has been dropped")?);
    }
    let rows = Vec::from_iter(drops.iter().map(|record| {
        let port = Guid::new(record.port_guid.get()).map(|guid| guid.to_string());
        let cause = DropCause::from_raw(record.cause).map_or("unknown", DropCause::name);
        [port.into(), record.count.into(), record.cause.into(), cause.into()]
    }));
    let columns = [("port", "port"), ("count", "count"), ("code", "code"), ("cause", "cause")];
    Ok(table::write(context.out, context.json, columns, &rows)?)
}

pub fn budget(context: &mut Context<'_>) -> Result<()> {
    let routines = context.instance.dpc_budget()?;
    if context.json {
        let routines = routines.iter().map(|routine| {
            json!({
                "routine": text(&routine.name),
                "budget_ns": routine.budget_ns,
                "max_ns": routine.max_ns,
                "runs": routine.histogram.iter().sum::<u64>(),
                "overruns": routine.overruns,
                "deferrals": routine.deferrals,
                "histogram": routine.histogram,
            })
        });
        return Ok(writeln!(context.out, "{}", Value::from_iter(routines))?);
    }
    if routines.is_empty() {
        writeln!(context.out, "no routine has run at dispatch level yet")?;
    }
    routines.iter().try_for_each(|routine| histogram(context, routine))
}

fn histogram(context: &mut Context<'_>, routine: &BudgetRecord) -> Result<()> {
    let BudgetRecord { overruns, deferrals, histogram, .. } = routine;
    let [budget, max] =
        [routine.budget_ns, routine.max_ns].map(|nanoseconds| nanoseconds as f64 / 1000.0);
    let (name, runs) = (text(&routine.name), histogram.iter().sum::<u64>());
    writeln!(
        context.out,
        "{name}: {runs} runs, longest {max:.1} us, {overruns} over the budget of {budget:.0} us, {deferrals} deferred"
    )?;

    let used =
        || histogram.iter().enumerate().filter(|(_, count)| **count != 0).map(|(bucket, _)| bucket);
    let (Some(first), Some(last), Some(most)) =
        (used().min(), used().max(), histogram.iter().max())
    else {
        return Ok(());
    };
    for bucket in first..=last {
        let (sign, bound) = if bucket + 1 == histogram.len() {
            (">=", 1 << (bucket - 1))
        } else {
            ("<", 1 << bucket)
        };
        let bar = "#".repeat((histogram[bucket] * BAR_WIDTH).div_ceil(*most) as usize);
        writeln!(
            context.out,
            "{}",
            format!("  {sign:>2} {bound:>5} us {:>10} {bar}", histogram[bucket]).trim_end()
        )?;
    }
    Ok(())
}
