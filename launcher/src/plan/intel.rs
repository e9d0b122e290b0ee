//! Intel MPI's pinning, as its `I_MPI_PIN` variables describe it.

use rankrun_protocol::Dialect;
use rankrun_protocol::binding::{BindTo, Domain, DomainOrder, ID_LIMIT, Id, IdSet, Level, Pinning, ids};
use rankrun_protocol::spec::Segment;

use crate::options::given::{boolean, count};
use crate::options::{Error, Request};

/// `None` if nothing asks for pinning. `segment` has the ranks' variables.
pub fn pinning(request: &Request, segment: &Segment) -> Result<Option<BindTo>, Error> {
    let parameters = &request.parameters;
    let list = parameters.get(&["I_MPI_PIN_PROCESSOR_LIST", "I_MPI_PIN_PROCS"]);
    let domain = parameters.get(&["I_MPI_PIN_DOMAIN"]);
    let by_default = request.dialect() == Dialect::Intel || list.is_some() || domain.is_some();
    if !parameters.parse(&["I_MPI_PIN"], boolean)?.unwrap_or(by_default) {
        return Ok(None);
    }
    let size = |text: &str| count(ID_LIMIT)(text.split(',').next()?).ok();
    let threads = segment.variable("OMP_NUM_THREADS").and_then(|value| size(value.to_str()?));
    let mut pinning = Pinning {
        domain: request
            .environment
            .text("SLURM_CPUS_PER_TASK")
            .and_then(|text| size(&text))
            .map_or(Domain::Auto, Domain::Size),
        order: parameters.parse(&["I_MPI_PIN_ORDER"], order)?.unwrap_or_default(),
        one_thread_per_core: parameters.parse(&["I_MPI_PIN_CELL"], is_core)?.unwrap_or(false),
        excluded: parameters.parse(&["I_MPI_PIN_PROCESSOR_EXCLUDE_LIST"], cpus)?.unwrap_or_default(),
    };
    if let Some(given) = list {
        given.parse(|text| read_list(&text.to_ascii_lowercase(), &mut pinning))?;
    } else if let Some(given) = domain {
        given.parse(|text| read_domain(&text.to_ascii_lowercase(), threads, &mut pinning))?;
    }
    Ok(Some(BindTo::Pinned(pinning)))
}

/// Reads `0,3,5-6`, where each CPU serves one rank, or the name of a set of CPUs.
fn read_list(text: &str, pinning: &mut Pinning) -> Result<(), String> {
    let (name, layout) = text.split_once(':').unwrap_or((text, ""));
    if ["", "all", "allcores", "allsocks"].contains(&name) || name.starts_with("map=") {
        if !layout.is_empty() && !layout.starts_with("map=") {
            return Err("grain, shift and offset are not supported; list the CPUs, as in 0,4,8,12".into());
        }
        pinning.domain = Domain::Auto;
        pinning.one_thread_per_core |= name == "allcores";
        return Ok(());
    }
    let mut sets = Vec::new();
    for item in text.split(',') {
        sets.extend(cpus(item)?.iter().map(IdSet::one));
        if sets.len() > ID_LIMIT as usize {
            return Err(format!("that is more than the limit of {ID_LIMIT} CPUs"));
        }
    }
    pinning.domain = Domain::Sets(sets);
    Ok(())
}

/// `threads` is the value of `OMP_NUM_THREADS`.
fn read_domain(text: &str, threads: Option<u32>, pinning: &mut Pinning) -> Result<(), String> {
    if let Some(masks) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        let sets = masks.split(',').map(mask).collect::<Option<_>>();
        pinning.domain = Domain::Sets(sets.ok_or("masks in hexadecimal are needed, such as [0x0f,0xf0]")?);
        return Ok(());
    }
    let (name, layout) = text.split_once(':').unwrap_or((text, "compact"));
    pinning.domain = match name {
        "auto" => Domain::Auto,
        "omp" => threads.map_or(Domain::Auto, Domain::Size),
        "core" => Domain::Object(Level::Core),
        "socket" | "sock" => Domain::Object(Level::Socket),
        "numa" => Domain::Object(Level::Numa),
        "node" => Domain::Object(Level::Machine),
        "cache1" => Domain::Object(Level::Cache(1)),
        "cache2" => Domain::Object(Level::Cache(2)),
        "cache3" | "cache" => Domain::Object(Level::Cache(3)),
        size => Domain::Size(count(ID_LIMIT)(size).map_err(
            |_| "write auto, omp, a number of CPUs, core, socket, numa, node, cache1 to cache3, or masks in brackets",
        )?),
    };
    match layout {
        "scatter" => pinning.order = DomainOrder::Scatter,
        "compact" | "platform" => {}
        _ => return Err("the layouts are compact, scatter and platform".into()),
    }
    Ok(())
}

fn mask(text: &str) -> Option<IdSet> {
    let digits = text.trim().trim_start_matches("0x");
    let mut set = IdSet::new();
    for (first, digit) in (0..ID_LIMIT).step_by(4).zip(digits.chars().rev()) {
        let bits = digit.to_digit(16)?;
        for bit in (0..4).filter(|bit| bits & (1 << bit) != 0) {
            set.insert(Id(first + bit));
        }
    }
    Some(set).filter(|set| !set.is_empty())
}

fn cpus(text: &str) -> Result<IdSet, String> {
    ids(text).ok_or_else(|| format!("'{text}' is not a list of CPUs, such as 0,2-3"))
}

fn order(text: &str) -> Result<DomainOrder, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "bunch" | "range" => Ok(DomainOrder::Bunch),
        "compact" => Ok(DomainOrder::Compact),
        "scatter" => Ok(DomainOrder::Scatter),
        "spread" => Ok(DomainOrder::Spread),
        _ => Err("choose one of bunch, compact, scatter, spread, range"),
    }
}

fn is_core(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "core" => Ok(true),
        "unit" => Ok(false),
        _ => Err("choose one of unit, core"),
    }
}
