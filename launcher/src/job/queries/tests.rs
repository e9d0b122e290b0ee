use rankrun_pmi::NodeId;
use rankrun_protocol::message::{Part, Up};

use super::super::tests::{actions, running, seconds};
use super::*;

const CLIENT: Recipient = Recipient::Client(ClientId(7));
const TIMEOUT: Duration = Duration::from_secs(2);

/// The id of the one query that the job has sent since the last call.
fn asked(job: &mut Job) -> QueryId {
    let [Action::Send(Down::Query { id, .. })] = actions(job)[..] else { panic!("no single query was sent") };
    id
}

fn answer(job: &mut Job, now: Instant, id: QueryId, nodes: &str) {
    job.handle_up(now, Up::Part { nodes: nodes.parse().unwrap(), part: Part::Answer { id, answer: Answer::Ping } });
}

fn answered(missing: NodeSet) -> Action {
    Action::Answered { recipient: CLIENT, answer: Answer::Ping, missing }
}

fn subscribed() -> Job {
    let mut job = running("");
    let interval = Duration::from_secs(5);
    let subscription = Subscription { query: Query::Ping, nodes: NodeSet::everything(), timeout: TIMEOUT, interval };
    job.subscribe(seconds(0), CLIENT, subscription);
    job
}

#[test]
fn a_query_is_answered_once_and_withdrawn_from_silent_nodes() {
    let mut job = running("");
    job.ask(seconds(0), CLIENT, Query::Ping, NodeSet::everything(), TIMEOUT);
    let id = asked(&mut job);
    answer(&mut job, seconds(1), id, "0");
    job.handle_time(seconds(2));
    answer(&mut job, seconds(3), id, "1");
    let silent = NodeSet::one(NodeId(1));
    assert_eq!(actions(&mut job), [Action::Send(Down::Cancel { id, nodes: silent.clone() }), answered(silent)]);
}

#[test]
fn a_subscription_asks_again_one_interval_after_each_answer() {
    let mut job = subscribed();
    for round in [0, 6, 12] {
        job.handle_time(seconds(round));
        let id = asked(&mut job);
        answer(&mut job, seconds(round + 1), id, "0-1");
        assert_eq!(actions(&mut job), [answered(NodeSet::new())]);
        assert_eq!(job.queries.next_deadline(), Some(seconds(round + 6)));
    }
}

#[test]
fn a_cancelled_subscription_costs_nothing_more() {
    let mut job = subscribed();
    let id = asked(&mut job);
    answer(&mut job, seconds(0), id, "0");
    job.cancel(CLIENT);
    answer(&mut job, seconds(1), id, "1");
    assert_eq!(actions(&mut job), [Action::Send(Down::Cancel { id, nodes: NodeSet::one(NodeId(1)) })]);
    assert_eq!(job.queries.next_deadline(), None);

    let mut resting = subscribed();
    let id = asked(&mut resting);
    answer(&mut resting, seconds(1), id, "0-1");
    resting.cancel(CLIENT);
    assert_eq!(resting.queries.next_deadline(), None);
}
