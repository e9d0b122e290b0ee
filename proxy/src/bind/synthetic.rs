//! `HWLOC_SYNTHETIC`: a symmetric machine described level by level, such as `package:2 [numa] core:4 pu:2`.

use rankrun_protocol::binding::{ID_LIMIT, Id, IdSet, Level};

use super::topology::Topology;

const DEPTH_LIMIT: usize = 32;

struct Tier<'a> {
    /// `None` for a group, and until a tier that was only a number gets its type.
    level: Option<Level>,
    /// How many of its objects the whole machine has.
    total: u32,
    /// How its objects are numbered, where that is not in order.
    indexes: Option<&'a str>,
}

pub fn read(text: &str) -> Result<Topology, String> {
    let (mut tiers, mut memory_tiers) = (Vec::<Tier>::new(), Vec::new());
    let mut typed = false;
    for word in words(text) {
        let above = tiers.last().map_or(1, |tier| tier.total);
        let (head, attributes) = word.split_once('(').unwrap_or((word, ""));
        let indexes = attributes.split([' ', ')']).find_map(|attribute| attribute.strip_prefix("indexes="));
        if head.starts_with('[') {
            memory_tiers.push(above);
        } else if !head.is_empty() {
            let (name, count) = head.split_once(':').map_or((None, head), |(name, count)| (Some(name), count));
            let total = count.parse::<u32>().ok().and_then(|count| count.checked_mul(above));
            let total = total.filter(|total| (1..=ID_LIMIT).contains(total));
            let total = total.ok_or_else(|| format!("'{head}' needs a count that makes 1 to {ID_LIMIT} objects"))?;
            typed |= name.is_some();
            tiers.push(Tier { level: name.map(level).transpose()?.flatten(), total, indexes });
        }
        if tiers.len() + memory_tiers.len() > DEPTH_LIMIT {
            return Err(format!("it has more than {DEPTH_LIMIT} levels"));
        }
    }
    if !typed {
        give_types(&mut tiers, memory_tiers.is_empty());
    }
    let last = tiers.last().filter(|tier| matches!(tier.level, None | Some(Level::Thread)));
    let is_pu_above = tiers.iter().rev().skip(1).any(|tier| tier.level == Some(Level::Thread));
    let last = last.filter(|_| !is_pu_above).ok_or("its last level, and no other, must be pu")?;
    let cpus = numbers(last, &tiers).ok_or("indexes= must give each pu a number of its own")?;

    let objects = |total: u32| cpus.chunks(cpus.len() / total as usize).map(|cpus| cpus.iter().copied().collect());
    let sets = tiers.iter().flat_map(|tier| objects(tier.total).map(|set| (tier.level, set)));
    memory_tiers.extend(tiers.iter().filter(|tier| tier.level == Some(Level::Numa)).map(|tier| tier.total));
    let memory = (0..).map(Id).zip(memory_tiers.into_iter().flat_map(objects));
    Ok(Topology::new(cpus.iter().copied().collect(), sets.collect(), memory.collect()))
}

/// Splits at the spaces that are outside brackets.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0i32;
    let is_gap = move |letter: char| {
        depth += i32::from("([".contains(letter)) - i32::from(")]".contains(letter));
        depth == 0 && letter.is_whitespace()
    };
    text.split(is_gap).filter(|word| !word.is_empty())
}

/// hwloc takes any letter case, and two letters or more of a name.
fn level(name: &str) -> Result<Option<Level>, String> {
    let lower = name.to_ascii_lowercase();
    let names = [
        ("package", Some(Level::Socket)),
        ("socket", Some(Level::Socket)),
        ("die", Some(Level::Die)),
        ("numanode", Some(Level::Numa)),
        ("node", Some(Level::Numa)),
        ("core", Some(Level::Core)),
        ("pu", Some(Level::Thread)),
        ("group", None),
        ("tile", None),
        ("module", None),
    ];
    match lower.as_bytes() {
        [b'l', depth @ b'1'..=b'5', b'i', ..] => Ok(Some(Level::InstructionCache(depth - b'0'))),
        [b'l', depth @ b'1'..=b'5', ..] => Ok(Some(Level::Cache(depth - b'0'))),
        _ => {
            let stem = lower.trim_end_matches(|letter: char| letter.is_ascii_digit());
            let known = names.iter().find(|(own, _)| stem.len() >= 2 && own.starts_with(stem));
            known.map(|&(_, level)| level).ok_or_else(|| format!("'{name}' is not a type of object"))
        }
    }
}

/// A description of bare numbers gets as many of the usual types as it has levels.
fn give_types(tiers: &mut [Tier], needs_numa: bool) {
    use Level::{Cache, Core, InstructionCache, Numa, Socket, Thread};
    let by_importance = [Thread, Numa, Socket, Core, Cache(2), Cache(1), Cache(3), InstructionCache(1)];
    let chosen: Vec<_> = by_importance.into_iter().filter(|&own| needs_numa || own != Numa).take(tiers.len()).collect();
    let upwards = [Thread, Core, InstructionCache(1), Cache(1), Cache(2), Cache(3), Numa, Socket];
    for (tier, level) in tiers.iter_mut().rev().zip(upwards.into_iter().filter(|level| chosen.contains(level))) {
        tier.level = Some(level);
    }
}

/// The operating system's number of each CPU, in topology order. `indexes=` lists them, or interleaves them by
/// loops, the fastest first, each written as `STEP*COUNT` or as the type that it runs over.
fn numbers(cpus: &Tier, tiers: &[Tier]) -> Option<Vec<Id>> {
    let total = cpus.total;
    let Some(indexes) = cpus.indexes else { return Some((0..total).map(Id).collect()) };
    let numbers: Vec<Id> = if indexes.chars().all(|letter| letter == ',' || letter.is_ascii_digit()) {
        indexes.split(',').map(|number| number.parse().ok().map(Id)).collect::<Option<_>>()?
    } else {
        let depth_of = |name: &str| {
            let wanted = level(name).ok()?;
            tiers.iter().position(|tier| tier.level == wanted)
        };
        let read_loop = |text: &str| match text.split_once('*') {
            Some((step, count)) => Some((step.parse().ok()?, count.parse().ok()?)),
            None => {
                let depth = depth_of(text)?;
                let outer = indexes.split(':').filter_map(depth_of).filter(|&other| other < depth).max();
                let own = tiers[depth].total;
                Some((total / own, own / outer.map_or(1, |outer| tiers[outer].total)))
            }
        };
        let mut loops: Vec<(u32, u32)> = indexes.split(':').map(read_loop).collect::<Option<_>>()?;
        let covered = loops.iter().try_fold(1u32, |product, &(_, count)| product.checked_mul(count))?;
        loops.push((1, total.checked_div(covered)?));
        let number = |place: u32| {
            let digit = |step, count| place.checked_div(step)?.checked_rem(count);
            loops.iter().rev().try_fold(0, |higher, &(step, count)| Some(higher * count + digit(step, count)?))
        };
        (0..total).map(|place| number(place).map(Id)).collect::<Option<_>>()?
    };
    let distinct = numbers.iter().copied().filter(|number| number.0 < ID_LIMIT).collect::<IdSet>().len();
    (distinct == numbers.len() && distinct == total as usize).then_some(numbers)
}
