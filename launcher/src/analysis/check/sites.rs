//! Gives source lines to the calls that are to be shown. One node reads each, and none reads any in a correct job.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankrun_protocol::Ranks;
use rankrun_protocol::calls::MpiSite;
use rankrun_protocol::check::{Involved, Mistake, Mistakes, Question, SiteKey, fold};
use rankrun_protocol::stack::shorten_paths;

use super::inquiry::Nodes;

/// How long nodes may take to read the lines of a mistake, and those for someone who waits to see pending calls.
const FOR_MISTAKES: Duration = Duration::from_secs(20);
const FOR_CALLS: Duration = Duration::from_secs(2);

pub async fn locate_mistakes(nodes: &Nodes, mistakes: Mistakes<SiteKey>) -> Vec<Mistake> {
    let calls = mistakes.iter().flat_map(|mistake| mistake.calls.iter().chain(&mistake.near_misses));
    let (mut locate, paths) = locator(nodes, calls.cloned().collect(), FOR_MISTAKES).await;
    // A compiler may copy a call, so several keys can turn out to be one line.
    let mut located = Mistakes::default();
    for mistake in mistakes {
        let mistake = mistake.map_sites(&mut locate);
        let calls =
            if mistake.calls.len() > super::operations::MOST_SINGLE { fold(mistake.calls) } else { mistake.calls };
        located.add(Mistake { calls, paths: paths.clone(), ..mistake });
    }
    located.into_iter().collect()
}

pub async fn locate_calls(nodes: &Nodes, calls: Vec<Involved<SiteKey>>) -> Vec<Involved> {
    let (mut locate, _) = locator(nodes, calls.clone(), FOR_CALLS).await;
    calls.into_iter().map(|call| call.map_sites(&mut locate)).collect()
}

/// Also returns the whole paths of the source files.
async fn locator(
    nodes: &Nodes,
    calls: Vec<Involved<SiteKey>>,
    limit: Duration,
) -> (impl FnMut(SiteKey) -> MpiSite + use<>, BTreeSet<String>) {
    let of: Ranks = calls.iter().filter_map(|call| call.ranks.iter().next()).collect();
    let (mut keys, mut sites) = (BTreeSet::new(), BTreeMap::<SiteKey, MpiSite>::new());
    for call in calls {
        call.map_sites(&mut |key| keys.insert(key));
    }
    if !keys.is_empty() {
        sites = nodes.ask(Question::Sites { keys, of, limit }).await.sites;
    }
    let paths = sites.values().filter_map(|site| Some(site.frame.source.as_ref()?.file.clone())).collect();
    shorten_paths(sites.values_mut().map(|site| &mut site.frame));
    (move |key: SiteKey| sites.get(&key).cloned().unwrap_or_else(MpiSite::unknown), paths)
}
