//! `ibctl objects`, `leaks` and `budget`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use ibal::diagnostics::{BudgetRecord, ObjectRecord, ObjectType, text};
use serde_json::{Value, json};

use super::Context;
use crate::table;

const BAR_WIDTH: u64 = 40;

/// Each process's objects under the handle of their parent, which is 0 for a root.
type Children = BTreeMap<(u64, u64), Vec<ObjectRecord>>;

pub fn objects(context: &mut Context<'_>) -> Result<()> {
    let objects = context.instance.objects()?;
    // The listing is not one snapshot, so an object's parent may be missing from it.
    let listed: HashSet<_> = objects.iter().map(|object| (object.process, object.handle)).collect();
    let mut children = Children::new();
    for object in objects {
        let parent =
            if listed.contains(&(object.process, object.parent)) { object.parent } else { 0 };
        children.entry((object.process, parent)).or_default().push(object);
    }
    let processes: Vec<_> =
        children.keys().filter(|(_, parent)| *parent == 0).map(|&(process, _)| process).collect();
    if context.json {
        let trees = processes
            .iter()
            .map(|&process| json!({"process": process, "objects": tree(&children, process, 0)}));
        return Ok(writeln!(context.out, "{}", Value::from_iter(trees))?);
    }
    for process in processes {
        writeln!(context.out, "process {process}")?;
        draw(context, &children, (process, 0), "")?;
    }
    Ok(())
}

fn type_name(object: &ObjectRecord) -> String {
    ObjectType::from_raw(object.object_type)
        .map_or(format!("type {}", object.object_type), |known| known.to_string())
}

fn tree(children: &Children, process: u64, parent: u64) -> Value {
    let objects = children.get(&(process, parent)).into_iter().flatten();
    Value::from_iter(objects.map(|object| {
        json!({
            "type": type_name(object),
            "handle": format!("{:#x}", object.handle),
            "references": object.references,
            "usable": object.usable != 0,
            "children": tree(children, process, object.handle),
        })
    }))
}

fn draw(
    context: &mut Context<'_>,
    children: &Children,
    parent: (u64, u64),
    indent: &str,
) -> Result<()> {
    let objects = children.get(&parent).map_or(&[][..], Vec::as_slice);
    for (index, object) in objects.iter().enumerate() {
        let (branch, trunk) =
            if index + 1 == objects.len() { ("└─", "   ") } else { ("├─", "│  ") };
        let note = if object.usable == 0 { "  (its adapter has left)" } else { "" };
        let ObjectRecord { handle, references, .. } = object;
        writeln!(
            context.out,
            "{indent}{branch} {} {handle:#x}  references={references}{note}",
            type_name(object)
        )?;
        draw(context, children, (object.process, *handle), &format!("{indent}{trunk}"))?;
    }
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
